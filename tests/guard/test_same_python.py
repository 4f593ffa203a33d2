"""Guarded code is otherwise the same Python."""

import functools
import linecache
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.fx

import tritonsafe
from support import processes
from support.compare import assert_same

OBSERVE = "import specimen; {}; print(specimen.observe(), '__tritonsafe__' in specimen.order.__code__.co_names)"
AFTER_IMPORT = "from tritonsafe._guard.api import guard; guard(specimen)"
AT_IMPORT = "import tritonsafe._startup as s; s.start(); "

#: More interpreters to try, separated as in PATH. They need no package installed.
PYTHONS = [sys.executable, *filter(None, os.environ.get("TEST_PYTHONS", "").split(os.pathsep))]


def is_guarded(function):
    return "__tritonsafe__" in function.__code__.co_names


@pytest.mark.parametrize("python", PYTHONS)
def test_the_specimen_behaves_as_before(python):
    def observe(code, **variables):
        folders = Path(__file__).parent, processes.ROOT, processes.ROOT / "kernels"
        path = os.pathsep.join(map(str, folders))
        variables = processes.environment(PYTHONPATH=path, **variables)
        command = [python, "-W", "error", "-c", code]
        return (
            subprocess.check_output(command, env=variables, text=True).strip().rpartition(" ")[::2]
        )

    stock, was_guarded = observe(OBSERVE.format("pass"))
    assert was_guarded == "False"
    assert observe(OBSERVE.format(AFTER_IMPORT)) == (stock, "True")
    assert observe(AT_IMPORT + OBSERVE.format("pass"), TRITONSAFE_GUARD="specimen") == (
        stock,
        "True",
    )
    if python == sys.executable:  # with torch loaded, the helpers look at each operand
        assert observe("import torch; " + OBSERVE.format(AFTER_IMPORT)) == (stock, "True")


@pytest.mark.slow
@pytest.mark.parametrize(
    "package", ["numpy.ma", pytest.param("toolz", marks=pytest.mark.needs("toolz"))]
)
def test_a_third_party_suite_passes_with_its_package_guarded(package, tmp_path):
    code = f"""
        import sys, pytest, torch
        code = pytest.main(["--pyargs", "{package}", "-q", "-p", "no:cacheprovider", "-c", "empty.ini", "--assert=plain"])
        names = [name for name, module in sys.modules.items() if "__tritonsafe__" in getattr(module, "__dict__", ())]
        print("guarded", len(names))
    """
    processes.write(tmp_path, {"empty.ini": "[pytest]"})
    outputs = [
        processes.script(tmp_path, code, **variables).stdout
        for variables in ({}, {"TRITONSAFE_GUARD": package})
    ]
    stock, guarded = (
        re.findall(r"(\d+) (passed|failed|error)", out.splitlines()[-2]) for out in outputs
    )
    assert guarded == stock and int({kind: n for n, kind in stock}["passed"]) > 100
    assert int(outputs[1].split()[-1]) > 5 > int(outputs[0].split()[-1])


def hiding(function):
    return lambda x: function(x)


def test_a_class_is_guarded_in_place_and_restored():
    class Head:
        def forward(self, x):
            return x.view(0, -1)

        @staticmethod
        @torch.no_grad()
        def static(x):
            return x.view(0, -1)

        @functools.cached_property
        def cached(self):
            return torch.zeros(0, 2).view(0, -1)

        @staticmethod
        @hiding
        def hidden(x):
            return x.view(0, -1)

        class Inner:
            shape = property(lambda self: torch.zeros(0, 2).view(0, -1))

    alias, stock, x = Head().forward, Head.forward.__code__, torch.zeros(0, 2)
    assert tritonsafe.guard(tritonsafe.guard(Head)) is Head
    assert {
        r.shape
        for r in (alias(x), Head.static(x), Head.hidden(x), Head().cached, Head.Inner().shape)
    } == {(0, 2)}
    tritonsafe.deactivate()
    tritonsafe.activate()
    assert Head.forward.__code__ is stock


@pytest.mark.needs("torchscript")
def test_torchscript_and_tracing_read_the_stock_code():
    @tritonsafe.guard
    def pick(x, rows):
        return x[rows].view(rows.size(0), -1)

    x, rows = torch.arange(8.0).view(4, 2, 1), torch.tensor([3, 1])
    traced = torch.jit.trace(pick, (x, rows[:1]))
    assert_same([torch.jit.script(pick)(x, rows), traced(x, rows)], [pick(x, rows)] * 2)
    assert_same(torch.fx.symbolic_trace(pick)(x, rows), pick(x, rows))


@pytest.mark.needs("dynamo")
def test_it_compiles_as_one_graph():
    @tritonsafe.guard
    def pick(x, rows, sizes, key):
        y = torch.stack([x, x])[key][rows].view(sizes[key], -1).clone()
        y[rows % 2] = y.max()
        y[rows % 2] += torch.Tensor.view(y, 2, -1).unflatten(0, (1, -1))[0]
        return y.masked_fill(y > 11, np.inf if key else np.Inf)

    arguments = torch.arange(8.0).view(4, 2), torch.tensor([3, 1]), [0, 2], 1
    assert_same(torch.compile(pick, backend="eager", fullgraph=True)(*arguments), pick(*arguments))


@pytest.mark.needs("numba")
def test_numba_compiles_the_stock_code(tmp_path):
    source = """
        import numba
        @numba.njit
        def total(x):
            return sum([x[i] for i in range(len(x))])
        def later(x, i):
            return x.reshape(-1)[i]
    """
    processes.write(tmp_path, {"fast.py": source})
    code = "import fast, numba, numpy as np; x = np.arange(4); print(fast.total(x), numba.njit(fast.later)(x, 2))"
    assert processes.python("-c", code, cwd=tmp_path, TRITONSAFE_GUARD="fast").stdout == "6 2\n"


def define(text, filename):
    scope = {}
    exec(compile(text, str(filename), "exec"), scope)
    return scope["f"]


def test_code_with_no_source_or_changed_source_is_left_alone(tmp_path, capsys):
    path = tmp_path / "changed.py"
    path.write_text("def f(x, i): return x[i + 1]\n")
    for filename, reason in (
        ("<nowhere>", "it has no source"),
        (path, "it no longer matches its source"),
    ):
        function = tritonsafe.guard(define("def f(x, i): return x[i]\n", filename))
        assert not is_guarded(function) and function("ab", 0) == "a"
        assert f"f is not guarded: {reason}" in capsys.readouterr().err


def test_a_notebook_cell(monkeypatch):
    """Its source is only in linecache, and each statement is compiled on its own."""
    lines = ["import torch\n", "def f(x): return torch.reshape(x, (0, -1))\n"]
    monkeypatch.setitem(linecache.cache, "<cell>", (1, None, lines, "<cell>"))
    function = define(f"\n{lines[1]}", "<cell>")
    function.__globals__["torch"] = torch
    assert tritonsafe.guard(function)(torch.zeros(0, 2)).shape == (0, 2)


def test_what_cannot_be_guarded():
    with pytest.raises(
        TypeError, match="target must be a Python function, class or module, got str"
    ):
        tritonsafe.guard("models.loss")

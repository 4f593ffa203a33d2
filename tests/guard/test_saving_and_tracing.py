"""What the host saves or traces holds nothing of ours."""

import os
import sys

import pytest
import torch
import torch.fx

import tritonsafe
from support import processes
from support.compare import assert_same

SAVE = """
    import cloudpickle, dill, torch, codebase

    class Model(torch.nn.Module):
        def forward(self, x, rows):
            import torch  # by default, dill leaves a script's globals behind
            picked = [x[rows] for _ in range(2)]
            return torch.cat(picked).clone().view(2 * len(rows), -1)[rows].mean(1), x.view(len(x), -1)

    assert Model()(torch.ones(2, 3), [0]) and Model()(torch.ones(0, 3), [])
    assert (codebase.scale(1), codebase.pick(-2)) == (3, 2)
    cloudpickle.register_pickle_by_value(codebase)
    saved = {
        "cloudpickle": cloudpickle.dumps(Model()),
        "dill": dill.dumps(Model()),
        "recursive": dill.dumps(Model(), recurse=True),
        "patched": cloudpickle.dumps([codebase.scale, codebase.pick]),
    }
    for name, data in saved.items():
        open(name + ".pickle", "wb").write(data)
"""
LOAD = """
import sys
if "without" in sys.argv:
    sys.modules.update(dict.fromkeys(name for name in [*sys.modules, "tritonsafe"] if name.startswith("tritonsafe")))
import dill, torch
load = lambda name: dill.load(open(name + ".pickle", "rb"))
for name in ("cloudpickle", "dill", "recursive"):
    means, flat = load(name)(torch.arange(6.0).view(2, 3), [1])
    try:
        empty = load(name)(torch.ones(0, 3), [])[1].shape[1]
    except RuntimeError:
        empty = "stock"
    print(means.item(), flat.shape[1], empty)
print(*(function(-2) for function in load("patched")))
"""
CODEBASE = "def scale(x):\n    return x * 2\n\ndef pick(x):\n    return x + 0\n"
PLUGIN = """
    from tritonsafe import Intercept, Plugin, Replace
    plugin = Plugin("one", [
        Replace("codebase:scale", "why", lambda stock, x: stock(x) + 1),
        Intercept("codebase:pick", "why", {"x + 0": abs}),
    ])
"""


def test_code_saved_by_value_runs_with_or_without_tritonsafe(tmp_path):
    source = processes.write(tmp_path / "source", {"save.py": SAVE, "codebase.py": CODEBASE})
    processes.install_plugin(source, "one", PLUGIN)
    processes.python("-m", "tritonsafe", "run", source / "save.py", cwd=tmp_path)
    without = processes.python("-c", LOAD, "without", cwd=tmp_path, TRITONSAFE_DISABLE=1)
    assert without.stdout.splitlines() == [*["4.0 3 stock"] * 3, "-4 -2"]
    # Pickles that users have saved ask for the helpers by this name.
    assert b'"FOUR_HELPERS"' in (tmp_path / "cloudpickle.pickle").read_bytes()
    # It is guarded again wherever the pickler has saved its globals.
    with_it = processes.python("-c", LOAD, cwd=tmp_path)
    assert with_it.stdout.splitlines() == ["4.0 3 3", "4.0 3 stock", "4.0 3 3", "-4 -2"]


def test_a_file_that_uses_the_name_of_our_switch_is_left_alone(tmp_path):
    processes.write(tmp_path, {"odd.py": "print(__build_class__(lambda: None, 'A').__name__)"})
    done = processes.python("-c", "import odd", cwd=tmp_path, TRITONSAFE_GUARD="odd")
    assert done.stdout == "A\n" and "odd is not guarded: its file uses" in done.stderr


def test_source_that_python_cannot_decode(tmp_path, capsys):
    """Python 3.8 imports such a file, and then cannot read its lines."""
    path = tmp_path / "latin.py"
    path.write_bytes("# café\ndef f(x, i): return x[i]\n".encode("latin-1"))
    module = type(sys)("latin")
    exec(compile("\ndef f(x, i): return x[i]\n", os.fspath(path), "exec"), vars(module))
    assert tritonsafe.guard(module).f("ab", 1) == "b"
    assert "latin is not guarded" in capsys.readouterr().err


@pytest.mark.parametrize(
    "tracer", ["fx", pytest.param("make_fx", marks=pytest.mark.needs("dynamo"))]
)
def test_a_symbolic_trace_is_stocks_and_leaves_no_memory(tracer):
    def function(x, n):
        return (
            torch.reshape(x, (-1, 4)).view(n, -1),
            x.view(x.size(0), -1),
            torch.mean(x[x.size(0) - 1]),
        )

    def trace():
        if tracer == "fx":
            return torch.fx.symbolic_trace(function)
        from torch.fx.experimental.proxy_tensor import make_fx

        return make_fx(function, tracing_mode="symbolic")(torch.ones(3, 2, 4), 3)

    stock, x = trace().code, torch.arange(40.0).view(5, 2, 4)
    expected = function(x, 5)
    tritonsafe.guard(function)
    assert trace().code == stock
    assert_same(function(x, 5), expected)
    with pytest.raises(IndexError):  # past both reshapes
        function(x[:0], 0)
    assert len(tritonsafe.repairs()) == 2

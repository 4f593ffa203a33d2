"""Plugins by others, on a small codebase of our own, each in a fresh process."""

import json
import textwrap

import pytest

import tritonsafe
from support import processes

CODEBASE = """
    import functools
    import torch

    def iou(a, b):
        return a * b

    def best(matrix):
        return matrix.max()

    clamped = lambda f: lambda *args: f(*args).clamp(max=1)
    rounding = lambda f: lambda x: f(x // 2)
    steps = []

    def step(x):
        steps.append(x)
        return 1 // len(x) * x

    def scale(x, factor=2, /, *rest, offset=0, **named):
        "Its docstring."
        return x * factor + offset

    class Base:
        def assign(self, a, b):
            return 100

    class Head(Base):
        @torch.no_grad()
        def assign(self, a, b):
            matrix = iou(a, b)
            found = best(matrix)
            return super().assign(a, b) + int(found)

        def leaky(self, a, b):
            matrix = iou(a, b)
            found = best(matrix)
            return found + matrix.sum()

        def clamped(self, a, b):
            matrix = clamped(iou)(a, b)
            return int(best(matrix))

        def rounded(self, a, b):
            matrix = iou(a, b)
            return int(rounding(best)(matrix))

        @staticmethod
        def flatten(x):
            return x.view(0, -1)
"""

HEADER = "from tritonsafe import *\nfrom tritonsafe.plugin import *\n"
PLUS_ONE = (
    "Replace('codebase:scale', 'why', lambda stock, *args, **kwargs: stock(*args, **kwargs) + 1)"
)

PRELUDE = """
import json, sys
def report(*values):
    import tritonsafe
    plugins = {p["name"]: p for p in tritonsafe.status()["plugins"]}
    print(json.dumps([values, plugins]))
"""


def test_under_compile_takes_three_values():
    with pytest.raises(ValueError, match=r"under_compile must be one of .* got 'eager'"):
        tritonsafe.Replace("codebase:scale", "why", abs, under_compile="eager")


@pytest.fixture
def run(tmp_path):
    def run(code, plugins, **options):
        processes.write(tmp_path, {"codebase.py": CODEBASE})
        for name, patches in plugins.items():
            source = patches if "plugin =" in patches else f"plugin = Plugin('{name}', [{patches}])"
            processes.install_plugin(tmp_path, name, HEADER + source)
        program = PRELUDE + textwrap.dedent(code)
        done = processes.script(tmp_path, program, TRITONSAFE_QUIET=1, **options)
        return (*json.loads(done.stdout), done.stderr)

    return run


def states(plugin):
    return [patch["state"] for patch in plugin["patches"]]


def test_a_whole_module_is_guarded_if_its_check_passes(run):
    code = "import codebase, torch; report('__tritonsafe__' in codebase.Head.flatten.__code__.co_names)"
    values, plugins, _ = run(code, {"one": "Guard('codebase:*', 'why', lambda module: None)"})
    assert (values, states(plugins["one"])) == ([True], ["applied"])
    values, plugins, _ = run(code, {"one": "Guard('codebase:*', 'why', lambda m: m.__name__)"})
    assert (values, plugins["one"]["patches"][0]["detail"]) == ([False], "codebase")


def test_patched_in_place_reloaded_and_undone(run):
    """`codebase` is itself the first to import torch."""
    values, plugins, log = run(
        """
        from codebase import scale as alias
        import codebase, importlib, inspect, pickle, tritonsafe
        seen = [alias(1), alias(1, 3, 4, offset=5, other=6), alias.__doc__, str(inspect.signature(alias))]
        assert "x * factor" in inspect.getsource(alias) and pickle.loads(pickle.dumps(alias)) is alias
        assert type(codebase.__spec__).__name__ == "ModuleSpec"
        seen.append(importlib.reload(codebase).scale(1))
        assert type(codebase.__loader__).__name__ == "SourceFileLoader"
        for _ in range(3):
            tritonsafe.deactivate(), tritonsafe.deactivate()
            stock = codebase.scale.__code__
            seen += [alias(1), codebase.scale(1)]
            tritonsafe.activate(), tritonsafe.activate()
            seen.append(codebase.scale(1))
        tritonsafe.deactivate()
        assert codebase.scale.__code__ is stock
        tritonsafe.activate()
        report(*seen)
        """,
        {"one": PLUS_ONE},
    )
    assert values == [
        3,
        9,
        "Its docstring.",
        "(x, factor=2, /, *rest, offset=0, **named)",
        3,
        *[2, 2, 3] * 3,
    ]
    assert (states(plugins["one"]), log) == (["applied"], "")


@pytest.mark.parametrize(
    "first", ["one", "tritonsafe_plugins.common.matching", "tritonsafe._ops.match"]
)
def test_a_plugin_or_our_own_module_is_the_first_to_import_torch(run, first):
    source = f"import torch\nplugin = Plugin('one', [{PLUS_ONE}])"
    values, _, log = run(f"import {first}, codebase; report(codebase.scale(1))", {"one": source})
    assert (values, log) == ([3], "")


def test_every_kind_of_patch_and_the_guard_on_one_function(run):
    patches = """
        Fuse('codebase:Head.assign', 'why', 'iou', 'best', lambda iou, best, a, b: -1 if len(a) > 2 else NotImplemented),
        Replace('codebase:Head.assign', 'why', lambda stock, *args: [stock(*args)]),
        Intercept('codebase:scale', 'why', {'x*factor': abs}),
        Guard('codebase:Head', 'why')"""
    code = """
        import torch, codebase
        class Child(codebase.Head):
            def assign(self, a, b): return ["child", *super().assign(a, b)]
        small, large = torch.arange(2), torch.arange(3)
        report(Child().assign(small, small), Child().assign(large, large), codebase.scale(-1), Child.flatten(torch.ones(0, 2)).shape)
    """
    for variables in ({}, {"TRITONSAFE_GUARD": "codebase"}):
        values, plugins, _ = run(code, {"one": patches}, **variables)
        assert values == [["child", 101], ["child", 99], 2, [0, 2]]
        assert [patch["calls"] for patch in plugins["one"]["patches"]] == [1, 2, 1, 0]


def test_code_that_is_not_what_a_patch_expects_is_skipped(run):
    reasons = {
        "Replace('codebase:gone', 'why', print)": "codebase has no gone",
        "Replace('codebase:Head.__init__', 'why', print)": "codebase has no Head.__init__",
        "Replace('codebase:Head', 'why', print)": "it is not a Python function",
        "Replace('codebase:iou', 'why', print, expect(params='a'))": "its parameters are (a, b), not (a)",
        "Guard('codebase:best', 'why', expect(uses='argmax'))": "it does not use argmax",
        "Guard('codebase:best', 'why', expect(only='min'))": "it has been changed to use max",
        "Intercept('codebase:iou', 'why', {'a + b': abs})": "it does not contain `a + b`",
        "Fuse('codebase:Head.leaky', 'why', 'iou', 'best', print)": "it has another use for the result of `iou`",
        "Fuse('codebase:Head.assign', 'why', 'iou', 'int', print)": "it does not pass the result of `iou` straight to `int`",
    }
    values, plugins, log = run(
        "import codebase; report(codebase.scale(1))", {"one": ", ".join([*reasons, PLUS_ONE])}
    )
    assert [patch["detail"] for patch in plugins["one"]["patches"]] == [*reasons.values(), ""]
    assert (values, log) == ([3], "")


def test_source_that_has_changed_since_the_import(run):
    code = """
        import codebase, pathlib, tritonsafe
        tritonsafe.deactivate()
        path = pathlib.Path(codebase.__file__)
        path.write_text(path.read_text().replace("+ offset", "- offset - 7"))
        tritonsafe.activate()
        report(codebase.scale(-1))
    """
    values, plugins, _ = run(
        code, {"one": "Intercept('codebase:scale', 'why', {'x * factor': abs})"}
    )
    assert (values, plugins["one"]["patches"][0]["detail"]) == (
        [-2],
        "it no longer matches its source",
    )


def test_broken_and_rival_plugins_leave_the_codebase_working(run, tmp_path):
    processes.write(
        tmp_path,
        {
            "junk-1.0.dist-info/entry_points.txt": "no section\n[[[",
            "junk-1.0.dist-info/METADATA": "Name: junk",
        },
    )
    values, plugins, log = run(
        "import codebase; report(codebase.scale(1), codebase.iou(2, 3))",
        {
            "a_raises": "plugin = 1 / 0",
            "b_exits": "plugin = __import__('sys').exit(4)",
            "c_wrong_type": "plugin = []",
            "d_halfway": "Replace('codebase:iou', 'why', print), Guard('codebase:best', 'why', lambda f: {}[0]), "
            + PLUS_ONE,
            "e_first": PLUS_ONE,
            "f_second": PLUS_ONE,
        },
    )
    assert values == [3, 6]
    for name, cause in {
        "a_raises": "ZeroDivisionError",
        "b_exits": "SystemExit",
        "c_wrong_type": "got list",
        "d_halfway": "KeyError",
    }.items():
        assert cause in plugins[name]["problem"] and log.count(f"plugin {name} is off") == 1
    assert states(plugins["d_halfway"]) == ["failed"] * 3
    assert (states(plugins["e_first"]), states(plugins["f_second"])) == (["applied"], ["skipped"])
    assert plugins["f_second"]["patches"][0]["detail"] == "plugin e_first has already patched it"
    shown = processes.python("-m", "tritonsafe", "status", cwd=tmp_path).stdout
    assert "d_halfway: not protected" in shown and "Uninstall one of the two plugins" in shown
    assert all(
        text in shown for text in ("ZeroDivisionError", "KeyError", "has already patched it")
    )


def test_fused_code_that_raises_gives_way_to_the_stock_code(run):
    code = "import torch, codebase; x = torch.arange(3); report(*(codebase.Head().assign(x, x) for _ in 'ab'))"
    values, plugins, log = run(
        code, {"one": "Fuse('codebase:Head.assign', 'why', 'iou', 'best', lambda *_: 1 / 0)"}
    )
    assert (values, states(plugins["one"]), log.count("ZeroDivisionError")) == (
        [104, 104],
        ["failed"],
        1,
    )


def test_a_wrapper_that_may_read_the_matrix_is_not_fused(run):
    fuse = "Fuse('codebase:Head.{}', 'why', 'iou', 'best', lambda *_: -1)"
    code = "import torch, codebase; x, head = torch.arange(3), codebase.Head(); report(head.clamped(x, x), head.rounded(x, x))"
    values, plugins, _ = run(code, {"one": f"{fuse.format('clamped')}, {fuse.format('rounded')}"})
    assert (values, states(plugins["one"])) == ([1, 2], ["skipped"] * 2)


FAULTY = """
from tritonsafe import *
def swappable(stock, x):
    return __import__("__main__").replacement(stock, x)
plugin = Plugin("one", [Replace("codebase:step", "why", swappable), Intercept("codebase:iou", "why", {"a * b": lambda value: value.nothing})])
def refuses(stock, x):
    raise ValueError("bad labels")
"""


def test_a_faulty_replacement_gives_way_to_the_stock_code_wherever_that_is_safe(run):
    code = """
        import codebase, one, torch, tritonsafe
        from tritonsafe.plugin import add_note

        def explains(stock, x):
            try:
                {}[0]
            except KeyError as error:
                add_note(error, "the cause")
                raise

        def outcome(function, x):
            global replacement
            tritonsafe.deactivate(), tritonsafe.activate(), codebase.steps.clear()
            replacement = function
            try:
                found = [codebase.step(torch.tensor(x)).tolist() for _ in range(2)]
            except Exception as error:
                found = type(error).__name__ + "!" * ("cannot take over" in str([error, getattr(error, "__notes__", "")]))
            (patch, _), = (p["patches"] for p in tritonsafe.status()["plugins"] if p["name"] == "one")
            return found, len(codebase.steps), patch["state"]

        report(
            outcome(lambda stock, x: x.nothing, [5]),
            outcome(lambda stock, x: x.view(7), [5]),
            outcome(lambda stock: None, [5]),
            outcome(lambda stock, x: stock(x).nothing, [5]),
            outcome(lambda stock, x: x.nothing, []),
            outcome(lambda stock, x: stock(x), []),
            outcome(one.refuses, [5]),
            outcome(explains, [5]),
            outcome(lambda stock, x: x.add_(1).nothing, [5]),
            outcome(lambda stock, x: stock(x + 1).nothing, [5]),
            outcome(lambda stock, x: stock(x).add_(1).nothing, [5]),
            [codebase.iou(2, 3), codebase.iou(2, 3)],
        )
    """
    values, _, log = run(code, {"one": FAULTY})
    assert values == [
        *[[[[5], [5]], 2, "failed"]] * 4,  # and the stock code ran once for each call
        *[["ZeroDivisionError", 1, "applied"]] * 2,  # the input is at fault
        ["ValueError", 0, "applied"],
        ["KeyError", 0, "applied"],
        ["AttributeError!", 0, "applied"],
        *[["AttributeError!", 1, "applied"]] * 2,
        [6, 6],
    ]
    assert (log.count("the replacement raised"), log.count("a handler raised")) == (4, 1)


@pytest.mark.parametrize(
    ("names", "expected"), [("ONE", [2, 6]), (" scale", [2, None]), ("torch,codebase:iou", [3, 6])]
)
def test_disabling_plugins_and_patches(run, names, expected):
    plugins = {"one": PLUS_ONE + ", Replace('codebase:iou', 'why', lambda *_: None)"}
    values, _, log = run(
        "import codebase; report(codebase.scale(1), codebase.iou(2, 3))",
        plugins,
        TRITONSAFE_DISABLE=names,
    )
    assert (values, log) == (expected, "")


def test_threads_that_import_activate_and_call_at_once(run):
    code = """
        import concurrent.futures, torch, tritonsafe
        def work(number):
            import codebase
            seen = set()
            for _ in range(5):
                (tritonsafe.activate, tritonsafe.deactivate, list, list)[number]()
                seen.update(codebase.scale(1) for _ in range(500))
            return seen
        sys.setswitchinterval(1e-5)
        seen = set().union(*concurrent.futures.ThreadPoolExecutor(4).map(work, range(4)))
        import codebase
        tritonsafe.deactivate()
        stock = codebase.scale(1)
        tritonsafe.activate()
        report(seen <= {2, 3}, stock, codebase.scale(1))
    """
    values, _, log = run(code, {"one": PLUS_ONE})
    assert (values, log) == ([True, 2, 3], "")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda ts: ts.Guard("module.function", "why"), "target must be 'module:qualname'"),
        (lambda ts: ts.Replace("a:b", "why", None), "replacement must be callable"),
        (lambda ts: ts.Intercept("a:b", "why", {"x =": abs}), "text of a Python expression"),
        (lambda ts: ts.Plugin("my plugin", []), "name must be"),
        (lambda ts: ts.Plugin("mine", [abs]), "patches must be Guard"),
    ],
)
def test_bad_declarations(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(tritonsafe)


BY_STRUCTURE = """
plugin = Plugin(
    "one",
    [Replace("models.matcher:best", "why", lambda *_: "patched"), Replace("models.other:f", "why", lambda *_: "beside")],
    structure=Structure("models.matcher", "best", mentions="max"),
)
"""


@pytest.mark.parametrize("first", ["torch", "src.zoo.pairing"])
def test_a_module_is_found_by_its_structure_under_any_name(run, tmp_path, first):
    other = "def f(): return 'stock'"
    files = {"src/zoo/pairing.py": CODEBASE, "src/zoo/other.py": other, "models/other.py": other}
    processes.write(tmp_path, {**files, "models/matcher.py": "def best(x): return min(x)  # max"})
    code = f"""
        import {first}, models.matcher, models.other, src.zoo.other, src.zoo.pairing, tritonsafe
        calls = lambda: [src.zoo.pairing.best(torch.ones(1)) == "patched", src.zoo.other.f(), models.matcher.best([1]), models.other.f()]
        import torch
        seen = calls()
        tritonsafe.deactivate()
        seen += map(str, calls()[:2])
        tritonsafe.activate()
        report(*seen)
    """
    values, plugins, log = run(code, {"one": BY_STRUCTURE})
    assert (values, log) == ([True, "beside", 1, "stock", "False", "stock"], "")
    targets = [patch["target"] for patch in plugins["one"]["patches"]]
    assert targets == ["src.zoo.pairing:best", "src.zoo.other:f"]
    values, _, log = run(code, {"one": BY_STRUCTURE}, TRITONSAFE_DISABLE="models.other:f")
    assert (values[:2], log) == ([True, "stock"], "")


def test_for_fork_moves_the_targets_and_needs_of_one_package():
    patches = [tritonsafe.Guard(x, "why") for x in ("net.a:f", "net:net", "netcv.b:g", "net.c:h")]
    plugin = tritonsafe.Plugin("net", patches, needs=[("net.a:f", None), "net", "g"])
    fork = plugin.for_fork("lab.net")
    assert [patch.target for patch in fork.patches] == ["lab.net.a:f", "lab.net:net", "lab.net.c:h"]
    assert (fork.name, fork.needs) == ("lab.net", [("lab.net.a:f", None), ("net",)])
    assert [patch.target for patch in plugin.for_fork("cv", of="netcv").patches] == ["cv.b:g"]
    with pytest.raises(ValueError, match=r"of must be one of \['net', 'netcv'\], got 'nett'"):
        plugin.for_fork("lab", of="nett")

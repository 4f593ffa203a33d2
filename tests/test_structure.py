"""The public names, which are permanent, and the direction of imports."""

import ast
import re

import pytest

import tritonsafe
import tritonsafe.plugin
from support.processes import ROOT

PUBLIC = """
    nonzero masked_select reshape view index index_put_ gather index_select stack pack collate Collate
    Padded Packed match_boxes Matches guard activate deactivate status repairs register Plugin Guard
    Replace Intercept Fuse InPieces in_pieces LazyPlugin Sites Structure
"""
HELPERS = (
    "Mismatch Structure Substitute add_note count_boxes expect explain_shapes has_kernel "
    "report_repair verify"
)


def test_the_public_names():
    of_ops = {name for names in tritonsafe._OPS.values() for name in names}
    assert set(tritonsafe.__all__) == {*PUBLIC.split(), *of_ops}
    assert all(getattr(tritonsafe, name).__doc__ for name in tritonsafe.__all__)
    assert tritonsafe.plugin.__all__ == HELPERS.split()


def test_type_checkers_see_every_public_name():
    tree = ast.parse((ROOT / "tritonsafe" / "__init__.py").read_text(encoding="utf-8"))
    names = [node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname]
    assert sorted(names) == tritonsafe.__all__


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


COMMANDS = ("tritonsafe_bench", "tritonsafe._cli", "tritonsafe._scan", "tritonsafe._drill")


@pytest.mark.parametrize(
    ("folder", "forbidden", "allowed"),
    [
        ("kernels", ("tritonsafe.", "tritonsafe_plugins", "tritonsafe_bench"), ()),
        (
            "tritonsafe",
            ("tritonsafe_plugins", "tritonsafe_bench", "triton."),
            ("tritonsafe_plugins.estimates.",),  # for `scan`
        ),
        *(
            (f"tritonsafe/{part}", ("tritonsafe_plugins", *COMMANDS), ())
            for part in ("_code", "_data", "_ddp", "_dispatch", "_guard", "_ops", "_patches")
        ),
        ("tritonsafe/_drill", ("tritonsafe._guard", "tritonsafe_plugins"), ()),
        (
            "tritonsafe/_scan",
            ("tritonsafe._", "tritonsafe_kernels", "torch."),
            ("tritonsafe._scan.",),
        ),
        ("plugins", ("tritonsafe_bench",), ()),
        (
            "bench",
            ("tritonsafe._", "tritonsafe_kernels", "tritonsafe_plugins"),
            ("tritonsafe_kernels.errors.",),
        ),
    ],
)
def test_imports_run_one_way(folder, forbidden, allowed):
    found = list(imports(folder))
    assert found, f"there is no {folder}"
    wrong = [pair for pair in found if f"{pair[1]}.".startswith(forbidden)]
    assert [pair for pair in wrong if not f"{pair[1]}.".startswith(allowed)] == []


def test_plugins_import_no_private_name():
    assert [pair for pair in imports("plugins") if re.match(r"tritonsafe.*\._", pair[1])] == []


def test_the_kernels_leave_settings_to_the_core():
    """Only the compiler's worker, and what starts it, see the process."""
    users = {file for file, name in imports("kernels") if f"{name}.".startswith("os.")}
    assert users == {"precompile.py", "compile_worker.py"}


def import_graph():
    """Imports count wherever they stand, and so does a module's name in a call that imports."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).replace(".__init__", ""): path
        for path in (ROOT / "tritonsafe").rglob("*.py")
    }

    def named_by(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            return [name if name in paths else node.module for name in inner]
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "__import__":
            return [getattr(node.args[0], "value", None)]
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "import_module":
            text = getattr(node.args[0], "values", node.args)[0]  # of an f-string, its start
            start = getattr(text, "value", None)
            is_ours = isinstance(start, str) and start.startswith("tritonsafe.")
            return [name for name in paths if is_ours and name.startswith(start)]
        return []

    return {
        module: {
            name
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            for name in named_by(node)
            if name in paths and name != module
        }
        for module, path in paths.items()
    }


def test_no_circle_of_imports():
    graph = import_graph()
    assert "tritonsafe._patches.activation" in graph["tritonsafe._startup"]  # a deferred one
    graph["tritonsafe._startup"].remove("tritonsafe._drill.job")  # only in a drill's own job
    while leaves := [module for module, needs in graph.items() if not needs & graph.keys()]:
        graph = {module: needs for module, needs in graph.items() if module not in leaves}
    assert sorted(graph) == []

"""The public names, which are permanent, and the direction of imports."""

import ast

import pytest

import tritonsafe
import tritonsafe.plugin
from support.processes import ROOT

RELEASED = """
    nonzero masked_select reshape view index index_put_ gather index_select stack pack collate Collate
    Padded Packed match_boxes Matches guard activate deactivate status repairs register Plugin Guard
    Replace Intercept Fuse
"""
HELPERS = (
    "Mismatch Structure Substitute add_note count_boxes expect explain_shapes has_kernel "
    "report_repair verify"
)


def test_the_public_names():
    of_ops = {name for names in tritonsafe._OPS.values() for name in names}
    assert set(tritonsafe.__all__) == {*RELEASED.split(), *of_ops, "InPieces", "in_pieces"}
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


PUBLIC_OPS = [f"tritonsafe.{module}" for module, names in tritonsafe._OPS.items() if names]
COMMANDS = ("tritonsafe_bench", "tritonsafe._scan", "tritonsafe._drill")


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("kernels", ("tritonsafe.", "tritonsafe_plugins", *COMMANDS)),
        ("tritonsafe", ("tritonsafe_plugins", *COMMANDS, "triton.")),
        ("plugins", ("tritonsafe._cli", "tritonsafe._guard", *PUBLIC_OPS, *COMMANDS)),
        ("drill", ("tritonsafe._guard", "tritonsafe_plugins._adapters", "tritonsafe_bench")),
        ("bench", ("tritonsafe._", "tritonsafe_kernels", "tritonsafe_plugins", "tritonsafe._scan")),
        (
            "scan",
            (
                "tritonsafe._",
                "tritonsafe_kernels",
                "tritonsafe_plugins",
                "tritonsafe_bench",
                "torch.",
            ),
        ),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    found = [pair for pair in imports(folder) if f"{pair[1]}.".startswith(forbidden)]
    allowed = {
        "scan": "tritonsafe_plugins.estimates.",
        "bench": "tritonsafe_kernels.errors.",
    }.get(folder, ())
    assert [pair for pair in found if not f"{pair[1]}.".startswith(allowed)] == []


def test_the_kernels_leave_settings_to_the_core():
    """Only the compiler's worker, and what starts it, see the process."""
    users = {file for file, name in imports("kernels") if f"{name}.".startswith("os.")}
    assert users == {"precompile.py", "compile_worker.py"}


def import_graph():
    """Imports count wherever they stand, and so does a module's name in a call that imports."""
    paths = {
        ".".join(path.relative_to(top.parent).with_suffix("").parts).replace(".__init__", ""): path
        for top in (ROOT / "tritonsafe", ROOT / "drill" / "tritonsafe._drill")
        for path in top.rglob("*.py")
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

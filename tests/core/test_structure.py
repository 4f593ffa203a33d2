"""The public names, which are permanent, and the direction of imports."""

import ast

import pytest

import tritonsafe
import tritonsafe.plugin
from support.processes import ROOT


def test_the_public_names():
    assert tritonsafe.__all__ == sorted(
        [
            "nonzero",
            "masked_select",
            "reshape",
            "view",
            "index",
            "index_put_",
            "gather",
            "index_select",
            "stack",
            "pack",
            "collate",
            "Collate",
            "Padded",
            "Packed",
            "match_boxes",
            "Matches",
            "guard",
            "activate",
            "deactivate",
            "status",
            "repairs",
            "register",
            "Plugin",
            "Guard",
            "Replace",
            "Intercept",
            "Fuse",
        ]
    )
    assert all(getattr(tritonsafe, name).__doc__ for name in tritonsafe.__all__)
    assert tritonsafe.plugin.__all__ == sorted(
        [
            "Mismatch",
            "add_note",
            "count_boxes",
            "expect",
            "explain_shapes",
            "has_kernel",
            "report_repair",
            "verify",
        ]
    )


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("kernels", ("tritonsafe.", "tritonsafe_plugins", "tritonsafe_bench", "os.")),
        ("tritonsafe", ("tritonsafe_plugins", "tritonsafe_bench", "triton.")),
        ("plugins", ("tritonsafe._", "tritonsafe_kernels", "tritonsafe_bench")),
        ("bench", ("tritonsafe._", "tritonsafe_kernels", "tritonsafe_plugins")),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    assert [pair for pair in imports(folder) if f"{pair[1]}.".startswith(forbidden)] == []


def test_one_module_uses_entrypoints():
    assert [file for file, name in imports("tritonsafe") if name == "entrypoints"] == [
        "discovery.py"
    ]

"""The guard's rewrite.

`x[key]` becomes `__tritonsafe__.subscript(x)[key]`, and `x.view(...)` becomes
`__tritonsafe__.call(x.view, site)(...)`. Both helpers return anything but a tensor or a torch
function unchanged, and Python still does the subscript or the call, so order of evaluation,
augmented assignment and errors stay as they were.
"""

from __future__ import annotations

import ast
import sys
from typing import Any

#: A global of each guarded module. Its trailing underscores exempt it from name mangling.
RUNTIME = "__tritonsafe__"
RUNTIME_MODULE = "tritonsafe._guard.runtime"

RESHAPES = ("view", "reshape")
REDUCTIONS = ("max", "min", "amax", "amin", "argmax", "argmin")
JOINS = ("stack", "cat", "concat")
_CALLS = frozenset(
    (*RESHAPES, *REDUCTIONS, *JOINS, "nonzero", "where", "masked_select", "gather", "index_select")
) | {"clamp_"}


def rewrite(tree: ast.Module, filename: str) -> None:
    _Rewriter(filename).visit(tree)
    start = int(ast.get_docstring(tree, clean=False) is not None)
    while start < len(tree.body) and getattr(tree.body[start], "module", "") == "__future__":
        start += 1
    if start < len(tree.body):
        statement = ast.Import([ast.alias(RUNTIME_MODULE, RUNTIME)])
        tree.body.insert(start, at_position_of(statement, tree.body[start]))


def at_position_of(new: Any, old: ast.AST) -> Any:
    """`new`, with the position of `old` wherever it has none."""
    pending = [new]
    while pending:
        node = pending.pop()
        if not hasattr(node, "lineno"):
            ast.copy_location(node, old)
            pending += ast.iter_child_nodes(node)
    return new


def _is_literal(key: Any) -> bool:
    """Whether a key is certain to hold no index tensor."""
    kind = type(key).__name__  # Python 3.8 has Index and ExtSlice
    if kind in ("Tuple", "ExtSlice", "Index", "UnaryOp"):
        parts = ast.iter_child_nodes(key)
        return all(_is_literal(p) for p in parts if not isinstance(p, (ast.Load, ast.unaryop)))
    return kind in ("Constant", "Slice")


class _Rewriter(ast.NodeTransformer):
    def __init__(self, filename: str) -> None:
        self._filename = filename

    def _through(self, helper: str, node: ast.expr, *extra: str) -> Any:
        function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), helper, ast.Load())
        return at_position_of(ast.Call(function, [node, *map(ast.Constant, extra)], []), node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Annotations can be read back as text, so they are left alone."""
        kept = {
            field: getattr(node, field)
            for field in ("annotation", "returns", "type_params")
            if getattr(node, field, None)
        }
        for field in kept:
            setattr(node, field, None)
        super().generic_visit(node)
        for field, value in kept.items():
            setattr(node, field, value)
        return node

    def visit_TypeAlias(self, node: ast.AST) -> ast.AST:
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Del) and not _is_literal(node.slice):
            node.value = self._through("subscript", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        callee = node.func
        if isinstance(callee, ast.Attribute) and callee.attr in _CALLS:
            name = callee.attr
            _keep_line_of_method_call(node, callee)
        elif isinstance(callee, ast.Name) and callee.id in _CALLS and callee.id not in REDUCTIONS:
            name = callee.id
        else:
            return node
        site = f"{self._filename}:{callee.end_lineno}:{callee.end_col_offset}"
        node.func = self._through("call", callee, *([site] if name in RESHAPES else []))
        return node


def _keep_line_of_method_call(call: ast.Call, method: ast.Attribute) -> None:
    """In a chain over several lines, newer Pythons report the line that has the method's name."""
    unpacks = any(isinstance(arg, ast.Starred) for arg in call.args) or any(
        keyword.arg is None for keyword in call.keywords
    )
    since = (3, 11) if call.keywords else (3, 10)
    if sys.version_info >= since and not unpacks and method.end_lineno != call.lineno:
        call.lineno = method.end_lineno or call.lineno
        call.col_offset = max(0, (method.end_col_offset or 0) - len(method.attr))

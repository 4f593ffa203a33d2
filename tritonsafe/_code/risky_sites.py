"""The guard's rewrite.

`x[key]` becomes `subscript(None, x)[key]`, and `x.view(...)` becomes `call(site, x.view)(...)`.
Both helpers return anything but a tensor or a torch function unchanged, and Python still does the
subscript or the call, so order of evaluation, augmented assignment and errors stay as they were.

dill and cloudpickle save code by value, so it must also run where our globals are missing. Each
helper is therefore written `(__tritonsafe__.call if __build_class__ is None else {}.get)`. A
guarded module sets that name to None. Anywhere else it is a builtin, which code has no reason to
read, and `{}.get` returns its second argument. Asking `globals()` would break a compiled graph.
"""

from __future__ import annotations

import ast
import sys
from typing import Any

from tritonsafe._code.shape_sources import sources_of_sizes
from tritonsafe._errors import Mismatch

#: A global of each guarded module. Its trailing underscores exempt it from name mangling.
RUNTIME = "__tritonsafe__"
#: Another, which is None.
SWITCH = "__build_class__"

_PROLOGUE = f"from tritonsafe._guard.runtime import HELPERS as {RUNTIME}; {SWITCH} = None"

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

RESHAPES = ("view", "reshape")
REDUCTIONS = ("max", "min", "amax", "amin", "argmax", "argmin")
JOINS = ("stack", "cat", "concat")
_CALLS = frozenset(
    (*RESHAPES, *REDUCTIONS, *JOINS, "nonzero", "where", "masked_select", "gather", "index_select")
) | {"clamp_", "mean"}


def rewrite(tree: ast.Module, filename: str) -> None:
    _Rewriter(filename, tree).visit(tree)
    start = int(ast.get_docstring(tree, clean=False) is not None)
    while start < len(tree.body) and getattr(tree.body[start], "module", "") == "__future__":
        start += 1
    if start < len(tree.body):
        prologue = ast.parse(_PROLOGUE).body
        for node in (node for statement in prologue for node in ast.walk(statement)):
            ast.copy_location(node, tree.body[start])
        tree.body[start:start] = prologue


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
    def __init__(self, filename: str, module: ast.Module) -> None:
        self._filename = filename
        self._scope: ast.AST = module

    def _through(self, helper: str, node: ast.expr, site: Any = None) -> Any:
        function = ast.IfExp(
            test=ast.Compare(ast.Name(SWITCH, ast.Load()), [ast.Is()], [ast.Constant(None)]),
            body=ast.Attribute(ast.Name(RUNTIME, ast.Load()), helper, ast.Load()),
            orelse=ast.Attribute(ast.Dict([], []), "get", ast.Load()),
        )
        return at_position_of(ast.Call(function, [ast.Constant(site), node], []), node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id == SWITCH:
            raise Mismatch(f"its file uses {SWITCH}, which guarded code needs")
        return node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Annotations can be read back as text, so they are left alone."""
        kept = {
            field: getattr(node, field)
            for field in ("annotation", "returns", "type_params")
            if getattr(node, field, None)
        }
        for field in kept:
            setattr(node, field, None)
        outer = self._scope
        self._scope = node if isinstance(node, _FUNCTIONS) else outer
        super().generic_visit(node)
        self._scope = outer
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
        callee = node.func
        is_reshape = getattr(callee, "attr", getattr(callee, "id", None)) in RESHAPES
        sources = sources_of_sizes(node, self._scope) if is_reshape else ""  # before the rewrite
        self.generic_visit(node)
        if isinstance(callee, ast.Attribute) and callee.attr in _CALLS:
            _keep_line_of_method_call(node, callee)
        elif not isinstance(callee, ast.Name) or callee.id not in _CALLS or callee.id in REDUCTIONS:
            return node
        place = f"{self._filename}:{callee.end_lineno}:{callee.end_col_offset}"
        node.func = self._through("call", callee, (place, sources) if is_reshape else None)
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

"""The guard's rewrite.

`x[key]` becomes `subscript(None, x)[key]`, and `x.view(...)` becomes `call(site, x.view)(...)`.
The target of `+=` goes through `update`, and `np.int` becomes `numpy("int", np).int`. Each helper
returns anything but torch's or NumPy's objects unchanged, and Python still does the subscript or
the call, so order of evaluation, augmented assignment and errors stay as they were.

dill and cloudpickle save code by value, so it must also run where our globals are missing. Each
helper is therefore written `(__tritonsafe__.call if __build_class__ is None else {}.get)`. A
guarded module sets that name to None. Anywhere else it is a builtin, which code has no reason to
read, and `{}.get` returns its second argument. Asking `globals()` would break a compiled graph.
"""

from __future__ import annotations

import ast
import sys
from typing import Any

from tritonsafe import _settings
from tritonsafe._code import droppable
from tritonsafe._code.families import CALLS, CLAMPS, NUMPY_RENAMED, RESHAPES
from tritonsafe._code.shape_sources import sources_of_sizes
from tritonsafe._errors import Mismatch, parse

#: A global of each guarded module. Its trailing underscores exempt it from name mangling.
RUNTIME = "__tritonsafe__"
#: Another, which is None.
SWITCH = "__build_class__"

_PROLOGUE = f"from tritonsafe._guard.runtime import FOUR_HELPERS as {RUNTIME}; {SWITCH} = None"

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def rewrite_sites(tree: ast.AST, filename: str) -> None:
    """The caller must give the code its two globals."""
    _Rewriter(filename, tree).visit(tree)
    if _settings.current.skip:
        droppable.rewrite(tree)


def rewrite(tree: ast.Module, filename: str) -> None:
    """For a module, which then sets those globals itself."""
    rewrite_sites(tree, filename)
    start = int(ast.get_docstring(tree, clean=False) is not None)
    while start < len(tree.body) and getattr(tree.body[start], "module", "") == "__future__":
        start += 1
    if start < len(tree.body):
        prologue = parse(_PROLOGUE).body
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


def is_literal(key: Any) -> bool:
    """Whether a key is certain to hold no index tensor."""
    kind = type(key).__name__  # Python 3.8 has Index and ExtSlice
    if kind in ("Tuple", "ExtSlice", "Index", "UnaryOp"):
        parts = ast.iter_child_nodes(key)
        return all(is_literal(p) for p in parts if not isinstance(p, (ast.Load, ast.unaryop)))
    return kind in ("Constant", "Slice")


class _Rewriter(ast.NodeTransformer):
    def __init__(self, filename: str, module: ast.AST) -> None:
        self._filename = filename
        self._scope = module
        self._numpy_names = {"np", "numpy"}
        #: pytest takes an `assert` apart, and keeps each method in a variable before calling it.
        self._methods_kept: dict[str, str] = {}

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

    def visit_alias(self, node: ast.alias) -> ast.AST:
        if node.name == "numpy" and node.asname:
            self._numpy_names.add(node.asname)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        """`from numpy import trapz` becomes `trapz = np.trapz`, guarded."""
        if not imports_a_renamed(node):
            return node
        statements: list[ast.stmt] = []
        for alias in node.names:
            if alias.name in NUMPY_RENAMED:
                numpy = ast.Call(ast.Name("__import__", ast.Load()), [ast.Constant("numpy")], [])
                helped = self._through("numpy", at_position_of(numpy, node), alias.name)
                target = ast.Name(alias.asname or alias.name, ast.Store())
                statements.append(
                    ast.Assign([target], ast.Attribute(helped, alias.name, ast.Load()))
                )
            else:
                statements.append(ast.ImportFrom("numpy", [alias], 0))
        return [at_position_of(statement, node) for statement in statements]

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        is_numpys = getattr(node.value, "id", None) in self._numpy_names
        if is_numpys and node.attr in NUMPY_RENAMED and isinstance(node.ctx, ast.Load):
            node.value = self._through("numpy", node.value, node.attr)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if (name := getattr(node.targets[0], "id", "")).startswith("@"):
            self._methods_kept[name] = getattr(node.value, "attr", "")
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Subscript):
            return self.generic_visit(node)
        self.visit_Subscript(node.target, "update")
        node.value = self.visit(node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript, helper: str = "subscript") -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Del) and not is_literal(node.slice):
            node.value = self._through(helper, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee, name = node.func, called_name(node)
        name = self._methods_kept.get(name, name)
        # The sizes are read before they are rewritten.
        sources = sources_of_sizes(node, self._scope) if name in RESHAPES else ""
        self.generic_visit(node)
        if not _is_risky(name, node):
            return node
        if isinstance(callee, ast.Attribute):
            _keep_line_of_method_call(node, callee)
        place = f"{self._filename}:{callee.end_lineno}:{callee.end_col_offset}"
        node.func = self._through("call", callee, (place, sources) if name in RESHAPES else None)
        return node


def imports_a_renamed(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.ImportFrom)
        and (node.module, node.level) == ("numpy", 0)
        and any(alias.name in NUMPY_RENAMED for alias in node.names)
    )


def called_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _is_risky(name: str, call: ast.Call) -> bool:
    if name in CLAMPS and not name.endswith("_"):
        return any(keyword.arg == "out" for keyword in call.keywords)
    is_builtin = getattr(call.func, "id", None) in ("max", "min")
    return name in CALLS and not is_builtin


def _keep_line_of_method_call(call: ast.Call, method: ast.Attribute) -> None:
    """In a chain over several lines, newer Pythons report the line that has the method's name."""
    unpacks = any(isinstance(arg, ast.Starred) for arg in call.args) or any(
        keyword.arg is None for keyword in call.keywords
    )
    since = (3, 11) if call.keywords else (3, 10)
    if sys.version_info >= since and not unpacks and method.end_lineno != call.lineno:
        call.lineno = method.end_lineno or call.lineno
        call.col_offset = max(0, (method.end_col_offset or 0) - len(method.attr))

"""What the source of a `view` or `reshape` says about where its sizes come from."""

from __future__ import annotations

import ast
import collections
import functools
from typing import Any

#: One letter for each size: the tensor's own, the result of arithmetic, or anything else.
OWN, COMPUTED, UNKNOWN = "o", "c", "?"
#: In place of those letters: every size is a constant or the tensor's own, or the tensor's first
#: axis may just have been made out of several.
ALL_OWN, JOINED = "*", "j"

_JOINING = (
    *("cat", "concat", "concatenate", "hstack", "vstack"),
    *("flatten", "ravel", "repeat", "repeat_interleave", "tile"),
)
_NAMESPACES = ("torch", "Tensor", "np", "numpy", "ndarray")


def sources_of_sizes(call: ast.Call, scope: ast.AST) -> str:
    """For a call in the function or module `scope`."""
    tensor, sizes = _operands(call)
    if len(sizes) == 1 and isinstance(sizes[0], (ast.Tuple, ast.List)):
        sizes = sizes[0].elts
    elif len(sizes) == 1 and isinstance(getattr(sizes[0], "right", None), ast.Tuple):
        sizes = [ast.Starred(sizes[0].left), *sizes[0].right.elts]  # x.shape[:2] + (-1,)
    if not any(isinstance(size, ast.UnaryOp) for size in sizes):  # there is no -1
        return ""
    parts = [size.value if isinstance(size, ast.Starred) else size for size in sizes]
    values = [_assigned_value(part, tensor, call, scope) for part in parts]
    own = [_is_own(value, tensor) for value in values]
    if any(isinstance(size, ast.Starred) for size in sizes):
        return ALL_OWN if all(is_own or _is_number(x) for is_own, x in zip(own, values)) else ""
    if not any(own) and getattr(getattr(tensor, "func", None), "attr", None) in _JOINING:
        return JOINED
    return "".join(
        OWN if is_own else COMPUTED if isinstance(value, ast.BinOp) else UNKNOWN
        for is_own, value in zip(own, values)
    )


def _operands(call: ast.Call) -> tuple[Any, list[Any]]:
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    owner = getattr(call.func, "value", None)
    if owner is None or _name_of(owner) in _NAMESPACES:  # the tensor is an argument
        owner, given = given[0] if given else None, given[1:]
    return owner, given[1:] if _name_of(call.func) == "unflatten" else given


def _is_number(node: Any) -> bool:
    return isinstance(getattr(node, "operand", node), ast.Constant)


def _is_own(size: Any, tensor: Any) -> bool:
    """Whether it reads `len(tensor)`, `tensor.size(...)`, `tensor.shape` or a part of those."""
    if isinstance(size, ast.Subscript):
        size = size.value
    if isinstance(size, ast.Call) and getattr(size.func, "id", None) == "len" and size.args:
        owner = size.args[0]
    else:
        size = size.func if isinstance(size, ast.Call) else size
        if not (isinstance(size, ast.Attribute) and size.attr in ("shape", "size")):
            return False
        owner = size.value
    has_call = any(isinstance(part, ast.Call) for part in ast.walk(owner))
    return tensor is not None and not has_call and ast.dump(owner) == ast.dump(tensor)


def _assigned_value(size: Any, tensor: Any, call: ast.Call, scope: ast.AST) -> Any:
    """For a variable, what it was set to, if that was once and the tensor is still the same."""
    if not isinstance(size, ast.Name) or tensor is None:
        return size
    stores, has_loop = _stores_in(scope)
    if len(stores[size.id]) != 1:
        return size
    line, value = stores[size.id][0]
    names = {_name_of(part) for part in ast.walk(tensor)}
    is_stale = any(
        line <= other and (has_loop or other < call.lineno)
        for name in names
        for other, _ in stores[name]
    )
    return size if value is None or (is_stale and _is_own(value, tensor)) else value


def _name_of(node: ast.AST) -> Any:
    return getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", None)


@functools.lru_cache(maxsize=1)
def _stores_in(scope: ast.AST) -> tuple[dict[Any, list[tuple[int, Any]]], bool]:
    """For each name, the lines that set it and any plain value; and whether there is a loop."""
    nodes: list[Any] = list(ast.walk(scope))
    values: dict[ast.AST, ast.AST] = {}
    for node in (node for node in nodes if isinstance(node, ast.Assign)):
        targets = getattr(node.targets[0], "elts", node.targets)  # n, c = x.shape; n, c = len(x), 3
        values.update(zip(targets, getattr(node.value, "elts", [node.value] * len(targets))))
    stores = collections.defaultdict(list)
    for node in nodes:
        is_set = isinstance(node, ast.arg) or isinstance(getattr(node, "ctx", None), ast.Store)
        if is_set and _name_of(node):
            stores[_name_of(node)].append((node.lineno, values.get(node)))
    return stores, any(isinstance(node, (ast.For, ast.While)) for node in nodes)

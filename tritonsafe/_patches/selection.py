"""Finding a patch's expressions in a function's definition."""

from __future__ import annotations

import ast
import re
from typing import Any, Iterator

from tritonsafe._errors import Mismatch, parse


def _reads_as(node: Any, text: str) -> bool:
    wanted = parse(text, mode="eval").body
    return type(node) is type(wanted) and ast.dump(node) == ast.dump(wanted)


def _nodes(definition: ast.FunctionDef) -> Iterator[Any]:
    for statement in definition.body:
        yield from ast.walk(statement)


def occurrences(definition: ast.FunctionDef, text: str) -> list[ast.expr]:
    found = [node for node in _nodes(definition) if _reads_as(node, text)]
    if not found:
        raise Mismatch(f"it does not contain `{text}`")
    return found


#: detectron2's and mmdet's. Any other wrapper might read the value that is never made.
_TRANSPARENT_WRAPPER = "retry_if_cuda_oom"


def _callee(node: Any, text: str) -> Any:
    """The `f` of `f(...)` or `retry_if_cuda_oom(f)(...)`, if it is `text` and gets no keyword."""
    if not isinstance(node, ast.Call) or node.keywords:
        return None
    callee = node.func
    if isinstance(callee, ast.Call) and len(callee.args) == 1 and not _reads_as(callee, text):
        wrapper = getattr(callee.func, "id", None) or getattr(callee.func, "attr", None)
        callee = callee.args[0] if wrapper == _TRANSPARENT_WRAPPER else callee
    return callee if _reads_as(callee, text) else None


def _neighbours(definition: ast.FunctionDef) -> Iterator[tuple[Any, Any]]:
    """Each assignment to one target, with the statement after it, unless that holds others."""
    for parent in (definition, *_nodes(definition)):
        for block in (getattr(parent, field, None) for field in ("body", "orelse", "finalbody")):
            for first, second in zip(block, block[1:]) if isinstance(block, list) else ():
                is_simple = isinstance(first, ast.Assign) and len(first.targets) == 1
                if is_simple and not hasattr(second, "body"):
                    yield first, second


def producer_consumer_pairs(
    definition: ast.FunctionDef, producer: str, consumer: str
) -> list[tuple[ast.expr, ast.expr]]:
    """The callables wherever the producer's result goes to the consumer, next, and nowhere else."""
    found, names = [], []
    for first, second in _neighbours(definition):
        name, making = getattr(first.targets[0], "id", ""), _callee(first.value, producer)
        for call in ast.walk(second) if name and making else ():
            using = _callee(call, consumer)
            if using and [getattr(arg, "id", None) for arg in call.args] == [name]:  # type: ignore[attr-defined]
                found.append((making, using))
                names.append(name)
    if not found:
        raise Mismatch(f"it does not pass the result of `{producer}` straight to `{consumer}`")
    if sum(len(occurrences(definition, name)) for name in set(names)) != len(found):
        raise Mismatch(f"it has another use for the result of `{producer}`")
    return found


def _reads(node: ast.AST, name: str) -> list[ast.Name]:
    names = (x for x in ast.walk(node) if isinstance(x, ast.Name) and x.id == name)
    updated = [x.target for x in ast.walk(node) if isinstance(x, ast.AugAssign)]
    return [x for x in names if not isinstance(x.ctx, ast.Store) or x in updated]


def _passed_on(definition: ast.FunctionDef) -> Iterator[tuple[ast.Name, tuple[ast.expr, bool]]]:
    """Of each `x = value` or `x, _ = value`: its only reader, the value, and if that is a pair."""
    for first, second in _neighbours(definition):
        (target,) = first.targets
        parts = target.elts if isinstance(target, ast.Tuple) else [target]
        name, *others = names = [getattr(part, "id", "") for part in parts]
        if len(others) > 1 or not all(names) or any(_reads(definition, x) for x in others):
            continue
        targets = second.targets if isinstance(second, ast.Assign) else ()
        ends_here = any(getattr(x, "id", None) == name for x in targets)
        reads = _reads(second, name)
        if len(reads) == 1 and (ends_here or reads == _reads(definition, name)):
            yield reads[0], (first.value, bool(others))


def _has_word(name: str, word: str) -> bool:
    """With `iou`, that is so of `box_giou`, `probiou` and `get_ious`, but not of `previous`."""
    return bool(re.search(rf"{word}(?![rs])|(^|_)[cdg]?{word}s", name.lower()))


def diagonals(
    definition: ast.FunctionDef, word: str, consumer: str
) -> list[tuple[ast.expr, ast.expr, bool]]:
    """For `Diagonals`: the two callables, and whether the first returns a pair."""
    found, passed_on = [], dict(_passed_on(definition))
    for call in _nodes(definition):
        if _callee(call, consumer) and len(call.args) == 1:
            value: Any = call.args[0]
            value, is_pair = passed_on.get(value, (value, False))
            if isinstance(value, ast.Subscript) and not is_pair:
                index = getattr(value.slice, "value", None)  # Python 3.8 has one more level
                value, is_pair = value.value if getattr(index, "value", index) == 0 else None, True
            if isinstance(value, ast.Call) and len(value.args) == 2 and not value.keywords:
                name = getattr(value.func, "attr", None) or getattr(value.func, "id", "")
                if _has_word(name, word):
                    found.append((value.func, call.func, is_pair))
    return found

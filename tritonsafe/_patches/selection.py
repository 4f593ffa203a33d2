"""Finding a patch's expressions in a function's definition."""

from __future__ import annotations

import ast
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


def producer_consumer_pairs(
    definition: ast.FunctionDef, producer: str, consumer: str
) -> list[tuple[ast.expr, ast.expr]]:
    """The callables wherever the producer's result goes to the consumer, next, and nowhere else."""
    found, names = [], []
    for parent in (definition, *_nodes(definition)):
        for block in (getattr(parent, field, None) for field in ("body", "orelse", "finalbody")):
            for first, second in zip(block, block[1:]) if isinstance(block, list) else ():
                if not (isinstance(first, ast.Assign) and len(first.targets) == 1):
                    continue
                name, making = getattr(first.targets[0], "id", None), _callee(first.value, producer)
                if name is None or making is None or hasattr(second, "body"):
                    continue
                for call in ast.walk(second):
                    using = _callee(call, consumer)
                    if using and [getattr(arg, "id", None) for arg in call.args] == [name]:  # type: ignore[attr-defined]
                        found.append((making, using))
                        names.append(name)
    if not found:
        raise Mismatch(f"it does not pass the result of `{producer}` straight to `{consumer}`")
    if sum(len(occurrences(definition, name)) for name in set(names)) != len(found):
        raise Mismatch(f"it has another use for the result of `{producer}`")
    return found

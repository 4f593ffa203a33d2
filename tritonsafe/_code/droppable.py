"""The rewrite that lets `TRITONSAFE_SKIP` drop a step of a plain loop.

Each loop's body goes into a `try`, whose handler asks `tritonsafe._skip.loops` whether to go on. It
finds that module in `sys.modules`, so it needs no global. Where there is none, it raises again.
"""

from __future__ import annotations

import ast
import functools
from types import CodeType
from typing import NamedTuple

from tritonsafe._errors import parse

_MARK = "tritonsafe loop"

_TRY = """
try: pass
except:
    if not getattr(__import__("sys").modules.get("tritonsafe._skip.loops"), "drops", {{}}.get)({}):
        raise
"""


class Loop(NamedTuple):
    """As a plain tuple, it is a constant of its function's code."""

    mark: str
    first_line: int
    last_line: int
    calls_backward: bool


def _wrap(loop: ast.For | ast.While) -> None:
    body = [node for statement in loop.body for node in ast.walk(statement)]
    if any(isinstance(x, (ast.Yield, ast.YieldFrom)) for x in body):
        return
    calls_backward = any(getattr(x, "attr", "") == "backward" for x in body)
    facts = Loop(_MARK, loop.lineno, loop.body[-1].end_lineno or loop.lineno, calls_backward)
    (attempt,) = parse(_TRY.format(tuple(facts))).body
    for node in ast.walk(attempt):
        ast.copy_location(node, loop.body[0])
    attempt.body, loop.body = loop.body, [attempt]


def rewrite(tree: ast.AST) -> None:
    """A model's `forward` has no training loop, and `torch.compile` is hampered by a `try`."""
    loops, pending = [], [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, (ast.For, ast.While)):
            loops.append(node)
        if not (isinstance(node, ast.FunctionDef) and node.name == "forward"):
            pending += ast.iter_child_nodes(node)
    for loop in loops:
        _wrap(loop)


@functools.lru_cache(maxsize=256)
def loops_of(code: CodeType) -> list[Loop]:
    return [Loop(*x) for x in code.co_consts if type(x) is tuple and x[:1] == (_MARK,)]

"""The one hook on `torch.autograd.backward`, which all of our features share.

The function's code is swapped, so its aliases follow. That happens only when someone registers,
because each swap makes `torch.compile` compile the callers again. Registering raises `Mismatch` if
a plugin has patched the function.
"""

from __future__ import annotations

import ast
import collections
import functools
from typing import Any, Callable, Iterator, Sequence

import torch

from tritonsafe._code import changes
from tritonsafe._code.changes import Hook
from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._errors import Mismatch

_OWNER = "tritonsafe"

#: The innermost first, each with whether it outlasts `deactivate`.
_decorators: dict[Callable[[Hook], Hook], bool] = {}

#: Each pair is called before the engine and after it.
_watchers: list[tuple[Hook, Hook]] = []


def wrap(decorator: Callable[[Hook], Hook], outlasts_deactivate: bool = False) -> None:
    """Run `decorator(stock)` in the function's place. Its frames show in tracebacks."""
    _decorators[decorator] = outlasts_deactivate
    _install(bool(_watchers))


def watch_engine(before: Hook, after: Hook) -> None:
    """Call `before` with the engine's roots, and `after` with its result. It needs torch's source.

    Neither is running while the engine is, so they add no frame to a traceback.
    """
    if (before, after) not in _watchers:
        if not _watchers:
            _install(True)
        _watchers.append((before, after))


def reset() -> None:
    """For `deactivate`, once it has restored the stock code. Put back what is to outlast that."""
    global _decorators
    _decorators = {decorator: True for decorator, outlasts in _decorators.items() if outlasts}
    _watchers.clear()
    if _decorators:
        _install(False)


def _install(watches_engine: bool) -> None:
    (function,) = changes.functions_of(torch.autograd.backward)
    changes.undo(function, _OWNER)
    if _decorators:
        changes.replace(function, _OWNER, _decorated)
    if watches_engine:
        changes.intercept(function, _OWNER, _select_engine_call)


def _decorated(function: Hook) -> Hook:
    for decorator in _decorators:
        function = decorator(function)
    return function


def _select_engine_call(definition: ast.FunctionDef) -> Sequence[tuple[ast.expr, Hook]]:
    call = getattr(definition.body[-1], "value", None)
    if not (isinstance(call, ast.Call) and "retain_graph" in ast.dump(call) and call.args):
        raise Mismatch("torch.autograd.backward does not end with the engine's call")
    return [
        (call.args[0], functools.partial(call_outside_graph, _before_engine)),
        (call, functools.partial(call_outside_graph, _after_engine)),
    ]


def _before_engine(roots: Sequence[Any]) -> Sequence[Any]:
    for before, _ in _watchers:
        before(roots)
    return roots


def _after_engine(result: object) -> object:
    for _, after in _watchers:
        after(result)
    return result


def is_inner_pass() -> bool:
    """Whether a backward pass is running on this thread, as around a reentrant checkpoint's."""
    if hasattr(torch._C, "_current_graph_task_id"):
        return bool(torch._C._current_graph_task_id() != -1)
    return not torch.is_grad_enabled()


def nodes(roots: Sequence[Any]) -> Iterator[Any]:
    """The nodes that a pass would run, nearest first. `roots` are tensors, or autograd's edges."""
    with torch._C.DisableTorchFunction():
        found = [
            x.grad_fn if isinstance(x, torch.Tensor) else getattr(x, "node", None) for x in roots
        ]
    pending, seen = collections.deque(found), {None}
    while pending:
        node: Any = pending.popleft()
        if node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node

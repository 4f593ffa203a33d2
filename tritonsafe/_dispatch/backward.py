"""The one hook on `torch.autograd.backward`, which the guard, DDP's repair and the drill share.

The function's code is swapped, so its aliases follow. That happens only when someone registers,
because each swap makes `torch.compile` compile the callers again. Registering raises `Mismatch` if
a plugin has patched the function.
"""

from __future__ import annotations

import ast
import functools
from typing import Callable, Sequence

import torch

from tritonsafe._code import changes
from tritonsafe._code.changes import Hook
from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._errors import Mismatch

_OWNER = "tritonsafe"

#: The innermost first, each with whether it outlasts `deactivate`.
_decorators: dict[Callable[[Hook], Hook], bool] = {}
_engine_hooks: tuple[Hook, Hook] | None = None


def wrap(decorator: Callable[[Hook], Hook], outlasts_deactivate: bool = False) -> None:
    """Run `decorator(stock)` in the function's place. Its frames show in tracebacks."""
    _decorators[decorator] = outlasts_deactivate
    _install(_engine_hooks)


def watch_engine(before: Hook, after: Hook) -> None:
    """Pass the engine's roots through `before`, and its result through `after`.

    Neither is running while the engine is, so they add no frame to a traceback. There is room for
    one such pair. It needs torch's source.
    """
    global _engine_hooks
    if _engine_hooks != (before, after):
        _install((before, after))
        _engine_hooks = before, after


def reset() -> None:
    """For `deactivate`, once it has restored the stock code. Put back what is to outlast that."""
    global _decorators, _engine_hooks
    _decorators = {decorator: True for decorator, outlasts in _decorators.items() if outlasts}
    _engine_hooks = None
    if _decorators:
        _install(None)


def _install(engine_hooks: tuple[Hook, Hook] | None) -> None:
    (function,) = changes.functions_of(torch.autograd.backward)
    changes.undo(function, _OWNER)
    if _decorators:
        changes.replace(function, _OWNER, _decorated)
    if engine_hooks:
        changes.intercept(function, _OWNER, functools.partial(_select_engine_call, *engine_hooks))


def _decorated(function: Hook) -> Hook:
    for decorator in _decorators:
        function = decorator(function)
    return function


def _select_engine_call(
    before: Hook, after: Hook, definition: ast.FunctionDef
) -> Sequence[tuple[ast.expr, Hook]]:
    call = getattr(definition.body[-1], "value", None)
    if not (isinstance(call, ast.Call) and "retain_graph" in ast.dump(call) and call.args):
        raise Mismatch("torch.autograd.backward does not end with the engine's call")
    return [
        (call.args[0], functools.partial(call_outside_graph, before)),
        (call, functools.partial(call_outside_graph, after)),
    ]

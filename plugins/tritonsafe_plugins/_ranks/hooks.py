"""Hooking DDP's reducer and `torch.autograd.backward`, once a process has made such a model.

The hooks on `backward` run before and after the engine, so they add no frame to a traceback.
"""

from __future__ import annotations

import ast
import functools
import sys
import threading
import weakref
from typing import Any, Callable

import torch

from tritonsafe._code import changes
from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._errors import Mismatch
from tritonsafe_plugins._ranks import board
from tritonsafe_plugins._ranks.reduction import CAN_TELL, Pass, Reduction, has_rival_passes, passes

_reductions: weakref.WeakKeyDictionary[Any, Reduction] = weakref.WeakKeyDictionary()


def make_reducer(
    stock: Callable[..., None], model: Any, parameters: Any, sparse: Any, /, *rest: Any
) -> None:
    stock(model, parameters, sparse, *rest)
    if (
        model.find_unused_parameters
        or model.static_graph
        or getattr(model, "_use_python_reducer", False)
    ):
        return
    if not board.store_of(model.process_group):
        raise Mismatch("its process group has no store")
    if parameters and isinstance(parameters[0], list):  # torch 1.10 has a list for each replica
        parameters, sparse = parameters[0], sparse[0]
    _hook_backward()
    _call_first(type(model.reducer), "_rebuild_buckets", Reduction.before_forward)
    _call_first(type(model.reducer), "prepare_for_backward", Reduction.arm)
    _reductions[model.reducer] = reduction = Reduction(model, list(parameters), any(sparse))
    reduction.watch()


def _call_first(kind: Any, name: str, step: Callable[[Reduction], None]) -> None:
    """On the reducer, because mmcv and Lightning call it without DDP's `forward`."""
    stock = getattr(kind, name)
    if getattr(stock, "__module__", None) == __name__:
        return

    def follow(reducer: Any) -> None:
        if reduction := _reductions.get(reducer):
            step(reduction)

    def method(reducer: Any, /, *args: Any) -> Any:
        call_outside_graph(follow, reducer)
        return stock(reducer, *args)

    setattr(kind, name, method)


def _hook_backward() -> None:
    def select(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
        call = getattr(definition.body[-1], "value", None)
        if not (isinstance(call, ast.Call) and "retain_graph" in ast.dump(call) and call.args):
            raise Mismatch("torch.autograd.backward does not end with the engine's call")
        return [(call.args[0], _outside_graph(_before)), (call, _outside_graph(_after))]

    (function,) = changes.functions_of(torch.autograd.backward)
    if not changes.is_intercepted(function):
        changes.intercept(function, changes.AUTOGRAD, select)


def _outside_graph(step: Callable[[Any], None]) -> changes.Hook:
    @functools.wraps(step)
    def hook(value: Any) -> Any:
        call_outside_graph(step, sys._getframe(1))
        return value

    return hook


def _before(frame: Any) -> None:
    """`frame` is that of `backward`."""
    if CAN_TELL and torch._C._current_graph_task_id() == -1:
        if passes and passes[0].thread != threading.get_ident():
            has_rival_passes.set()
        passes.clear()  # one that raised is still there
    given = frame.f_locals
    may_be_followed = bool(given["retain_graph"] or given.get("inputs"))
    passes.append(Pass(may_be_followed, threading.get_ident(), []))


def _after(_: Any) -> None:
    if passes:
        ended = passes.pop()
        for reduction in ended.reductions:
            reduction.after_pass(ended)

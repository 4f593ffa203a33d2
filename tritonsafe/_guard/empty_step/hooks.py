"""Putting the watch into torch's functions, at the first such repair.

They then stay hooked and do nothing between watches, because each change of a function's code would
make `torch.compile` compile its callers again.
"""

from __future__ import annotations

import contextlib
import inspect
from types import FunctionType
from typing import Any, Callable

import torch

from tritonsafe._code import changes
from tritonsafe._dispatch import backward
from tritonsafe._dispatch.modes import call_outside_graph, is_capturing
from tritonsafe._errors import Mismatch
from tritonsafe._guard.empty_step import gradients, means, watch

_are_in_place = False


def watch_this_step(site: str, error: Exception) -> None:
    """Call on repairing `error`."""
    global _are_in_place
    watch.start(site, error, means.mean_method)
    if not _are_in_place:
        _are_in_place = True
        with contextlib.suppress(Mismatch):  # a plugin has replaced it
            backward.wrap(_checking_backward)
        _hook(torch.autograd.grad, gradients.checked_grad)
        _hook(torch.cuda.amp.GradScaler.scale, gradients.noting_the_scaler)
        for function in list(vars(torch.nn.functional).values()):
            if inspect.isfunction(function) and "reduction" in function.__code__.co_varnames:
                _hook(function, means.loss_or_zero)


def forget() -> None:
    """For `deactivate`, which gives every function its stock code back."""
    global _are_in_place
    _are_in_place = False
    watch.end()


def _checking_backward(stock: changes.Hook) -> changes.Hook:
    """Unlike the other hooks, it need not ask about graph capture: `backward` breaks any graph."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        if watch.current is None:
            return stock(*args, **kwargs)
        return call_outside_graph(gradients.checked_backward, stock, args, kwargs)

    return hook


def _hook(function: Any, handler: Callable[..., Any]) -> None:
    def wrap(stock: FunctionType) -> Callable[..., Any]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            # In this order, so that compiled code does not come to depend on the watch.
            if is_capturing() or watch.current is None:
                return stock(*args, **kwargs)
            return call_outside_graph(handler, stock, args, kwargs)

        return hook

    with contextlib.suppress(Mismatch):  # a plugin has replaced it
        changes.replace(function, "tritonsafe", wrap)

"""Keeping every optimiser from a step that `judging` refuses."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

import torch

from tritonsafe._dispatch import backward, modes
from tritonsafe._reporting import log
from tritonsafe._skip import judging, limit, skipping
from tritonsafe._skip.judging import training

_CAN_SEE_PASSES = hasattr(torch._C, "_current_graph_task_id")

_WITHIN_BACKWARD = (
    "TRITONSAFE_SKIP cannot skip a step that is not finite, because an optimiser runs within the "
    "backward pass."
)


class _Thread(threading.local):
    #: Whether a judged step is running. One optimiser may call another's, or its base class's.
    is_stepping = False


_thread = _Thread()


class _Refused(BaseException):
    """Leaves an optimiser's step from within its closure."""


def _is_exempt() -> bool:
    """An optimiser may run inside the backward pass, or be recorded in a CUDA graph."""
    if not limit():
        return True
    may_be_within = _CAN_SEE_PASSES or training.is_in_backward  # an old torch goes by `no_grad`
    if may_be_within and modes.call_outside_graph(backward.is_inner_pass):
        judging.steps_within_backward = True
        log.warn_once(_WITHIN_BACKWARD, _WITHIN_BACKWARD)
    return judging.steps_within_backward or modes.is_recording_cuda_graph()


def _begin_step(optimiser: Any, grad_scaler: Any = None) -> None:
    modes.call_outside_graph(judging.decide, optimiser, grad_scaler)
    _thread.is_stepping = True


def _deciding_after(closure: Callable[[], Any], optimiser: Any) -> Callable[[], Any]:
    def run() -> Any:
        loss = closure()
        if not _thread.is_stepping:  # LBFGS calls it again, with the weights half changed
            _begin_step(optimiser)
            if training.is_refused:
                raise _Refused(loss)
        return loss

    return run


def _gated(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)  # with the attribute by which torch knows that it has hooked it
    def step(optimiser: Any, /, *args: Any, **options: Any) -> Any:
        if _is_exempt():
            return stock(optimiser, *args, **options)
        if _thread.is_stepping:
            return None if training.is_refused else stock(optimiser, *args, **options)
        training.optimisers.add(optimiser)
        try:
            if callable(options.get("closure")):
                options["closure"] = _deciding_after(options["closure"], optimiser)
            elif args and callable(args[0]):
                args = _deciding_after(args[0], optimiser), *args[1:]
            else:
                _begin_step(optimiser)
                if training.is_refused:
                    return None
            return stock(optimiser, *args, **options)
        except _Refused as refusal:
            return refusal.args[0]
        finally:
            _thread.is_stepping = False

    step.is_gated = True  # type: ignore[attr-defined]
    return step


@skipping.hook
def add_optimiser(optimiser: Any) -> None:
    if not getattr(type(optimiser).step, "is_gated", False):
        type(optimiser).step = _gated(type(optimiser).step)
    training.optimisers.add(optimiser)
    judging.before_batch(None)


def scaled_step(
    stock: Callable[..., Any], grad_scaler: Any, /, optimizer: Any, *args: Any, **options: Any
) -> Any:
    """`GradScaler.step` calls no optimiser after an overflow, so the step is decided here."""
    if _is_exempt() or _thread.is_stepping or not grad_scaler.is_enabled():
        return stock(grad_scaler, optimizer, *args, **options)
    training.optimisers.add(optimizer)
    training.scaled.add(optimizer)
    try:
        _begin_step(optimizer, grad_scaler)
        return stock(grad_scaler, optimizer, *args, **options)
    finally:
        _thread.is_stepping = False

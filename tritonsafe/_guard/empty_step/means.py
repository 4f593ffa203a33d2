"""A mean of nothing, as a zero that stays attached to the graph."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from types import FunctionType
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe._code.risky_sites import RUNTIME
from tritonsafe._dispatch.modes import is_capturing
from tritonsafe._guard.empty_step import watch
from tritonsafe._reporting.repairs import record_repair

_stock_mean = Tensor.mean


def _is_nan_to_replace(result: Any) -> bool:
    """A mean that is neither in the graph nor below guarded code is no part of the step."""
    current = watch.current
    if current is None or not current.zeroes_means or is_capturing():
        return False
    if not watch.any_element(result, torch.isnan):
        return False
    frames = traceback.walk_stack(sys._getframe())
    return result.requires_grad or any(RUNTIME in frame.f_code.co_names for frame, _ in frames)


def _report(name: str, x: Any) -> None:
    frames = traceback.walk_stack(sys._getframe())
    site = next(
        (frame.f_code.co_filename, line)
        for frame, line in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "tritonsafe")
    )
    record_repair(
        "mean", f"{name} of {tuple(x.shape)} is a mean of nothing; took it to be zero", site
    )


def mean_or_zero(mean: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For `torch.mean` and the method. The zero is the sum."""
    result, x = mean(*args, **kwargs), args[0] if args else kwargs["input"]
    if is_capturing() or x.numel() or not _is_nan_to_replace(result):
        return result
    _report("mean", x)
    return torch.sum(*args, **kwargs)


@functools.wraps(_stock_mean)
def mean_method(*args: Any, **kwargs: Any) -> Any:
    return mean_or_zero(_stock_mean, *args, **kwargs)


def loss_or_zero(stock: FunctionType, args: Any, kwargs: Any) -> Any:
    """For the losses of `torch.nn.functional`, also where every target is ignored."""
    result = stock(*args, **kwargs)
    if not _is_nan_to_replace(result) or result.dim():
        return result
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.arguments.update(dict.fromkeys({"size_average", "reduce"} & call.arguments.keys()))
    call.arguments["reduction"] = "sum"
    total = stock(*call.args, **call.kwargs)
    if total != 0:
        return result
    _report(stock.__name__, args[0])
    return total

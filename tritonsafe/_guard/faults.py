"""Recognising the errors that the guard repairs, and making a repair."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from tritonsafe._dispatch.limits import INT_MAX
from tritonsafe._dispatch.limits import LARGE_MASK as LARGE_MASK
from tritonsafe._dispatch.modes import called_by_framework, is_capturing
from tritonsafe._reporting.repairs import report_repair
from tritonsafe_kernels.errors import is_out_of_memory


def describe(x: Tensor) -> str:
    return f"{tuple(x.shape)} on {x.device}"


def operands(function: Any, args: Any, kwargs: Any, *names: str) -> list[Any]:
    """The tensor and the named arguments, however they were passed. None for one left out."""
    owner = getattr(function, "__self__", None)
    given = [owner, *args] if isinstance(owner, Tensor) else list(args)
    return given + [kwargs.get(name) for name in ("input", *names)[len(given) :]]


def is_across_devices(error: Exception, x: Tensor, others: Iterable[Tensor]) -> bool:
    text = str(error).lower()
    return (
        ("device" in text or "backend" in text)
        and "assert" not in text
        and not is_out_of_memory(error)
        and any(other.device != x.device for other in others)
    )


def is_past_nonzero_limit(error: Exception, sizes: Iterable[int]) -> bool:
    """`sizes` are those of the masks that were searched, after any broadcasting."""
    signs = ("INT_MAX", "overflow", "negative dimension")
    return any(sign in str(error) for sign in signs) and any(size > LARGE_MASK for size in sizes)


def is_near_nonzero_limit(device: torch.device, size: int) -> bool:
    """There, old CUDA builds fail with no error to catch, so the stock op must not be tried.

    Ours gives torch's result, so using it is no repair.
    """
    is_near = type(size) is int and LARGE_MASK < size < INT_MAX  # a symbolic size is left alone
    return is_near and device.type != "cpu" and not is_capturing()


def repair(op: str, detail: str, error: Exception, mend: Callable[[], Any]) -> Any:
    """Call from the handler of `error`, which stands while torch is recording a graph."""
    if is_capturing():
        raise error
    report_repair(op, detail, error)
    with called_by_framework:
        return mend()

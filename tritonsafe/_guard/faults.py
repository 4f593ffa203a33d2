"""Recognising the errors that the guard repairs, and making a repair."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from torch import Tensor

from tritonsafe._modes import hosted, is_capturing
from tritonsafe._repairs import report_repair
from tritonsafe_kernels.memory import is_out_of_memory

#: Old CUDA builds refuse a mask of 2^31 elements, and fail in other ways somewhat below that.
LARGE_MASK = 2**30


def describe(x: Tensor) -> str:
    return f"{tuple(x.shape)} on {x.device}"


def is_across_devices(error: Exception, x: Tensor, others: Iterable[Tensor]) -> bool:
    text = str(error)
    return (
        ("device" in text or "backend" in text)
        and "assert" not in text
        and not is_out_of_memory(error)
        and any(other.device != x.device for other in others)
    )


def is_past_nonzero_limit(error: Exception, masks: Iterable[Tensor]) -> bool:
    signs = ("INT_MAX", "overflow", "negative dimension")
    return any(sign in str(error) for sign in signs) and any(
        mask.numel() > LARGE_MASK for mask in masks
    )


def repair(op: str, detail: str, error: Exception, mend: Callable[[], Any]) -> Any:
    """Call from the handler of `error`, which stands while torch is recording a graph."""
    if is_capturing():
        raise error
    report_repair(op, detail, error)
    with hosted:
        return mend()

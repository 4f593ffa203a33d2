"""Allocating results, and recognising when that fails."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor


def is_out_of_memory(error: BaseException) -> bool:
    """Old torch has no exception type for this, and the CPU allocator still has none."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "cannot allocate")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, with an error that says which result does not fit.

    The error keeps torch's type and text, because frameworks retry on them.
    """
    try:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    except RuntimeError as error:
        size = math.prod(shape) * torch.empty(0, dtype=dtype).element_size()
        raise type(error)(
            f"cannot allocate the result: shape {tuple(shape)} of {dtype} takes "
            f"{size / 2**30:,.1f} GiB on {device}. {error}"
        ) from None

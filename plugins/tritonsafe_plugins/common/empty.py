"""Input with no objects.

`torch.as_tensor([])` is what a usual data set makes of an empty list. It has one axis, and floats.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe.experimental import is_out_of_memory, reraise_interruption


def no_rows(x: Any, row: tuple[int, ...], dtype: torch.dtype | None = None) -> Any:
    """`x` itself, unless it is empty and lacks the axes of a `row`, or is floats for `dtype`."""
    if not isinstance(x, Tensor) or x.numel():
        return x
    is_shaped = x.dim() == len(row) + 1 and not len(x)
    if is_shaped and not (dtype and x.is_floating_point()):
        return x
    return torch.zeros((0, *row), dtype=dtype or x.dtype, device=x.device)


def stock_or(stock: Callable[[], Any], repair: Callable[[], Any]) -> Any:
    """For a function that keeps no state. A fork may have mended it in its own way."""
    try:
        return stock()
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        reraise_interruption(error)
        if is_out_of_memory(error):
            raise
    return repair()

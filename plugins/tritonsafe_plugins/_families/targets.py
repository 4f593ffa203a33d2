"""The targets of an image with no objects.

`torch.as_tensor([])` is what a usual data set makes of an empty list. It has one axis, and floats.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def no_rows(x: Any, row: tuple[int, ...], dtype: torch.dtype | None = None) -> Any:
    """`x` itself, unless it is empty and lacks the axes of a `row`, or is floats for `dtype`."""
    if not isinstance(x, Tensor) or x.numel():
        return x
    is_shaped = x.dim() == len(row) + 1 and not len(x)
    if is_shaped and not (dtype and x.is_floating_point()):
        return x
    return torch.zeros((0, *row), dtype=dtype or x.dtype, device=x.device)

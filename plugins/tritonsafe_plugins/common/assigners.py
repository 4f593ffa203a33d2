"""What the assigners of every framework share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch

#: The dtypes that float32 holds exactly.
NARROW = torch.float32, torch.float16, torch.bfloat16


def size_in_words(boxes: int, anchors: int, images: int | None = None) -> str:
    size = f"{boxes:,} boxes x {anchors:,} anchors"
    if images is None:
        return size
    return f"{images:,} {'image' if images == 1 else 'images'} x {size}"


def is_within(points: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """From three `(n, 2)` to `(n,)`: whether each point is strictly between those two corners."""
    gaps = torch.minimum(points - low, high - points)
    return torch.minimum(gaps[:, 0], gaps[:, 1]) > 0


def distances_to_sides(boxes: Tensor, points: Tensor) -> Tensor:
    """From `(n, 4)` boxes and `(n, 2)` points to `(n, 4)`: left, top, right and bottom."""
    return torch.cat([points - boxes[:, :2], boxes[:, 2:] - points], 1)


def require_float32(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.dtype != torch.float32:
            raise Mismatch(f"the {name} are {getattr(x, 'dtype', type(x).__name__)}, not float32")


def refuse_float64(*values: Any) -> None:
    """The ops on pairs rank float32, to which only narrower types can be widened."""
    if any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in values):
        raise Mismatch("some of the input or of the costs is float64")

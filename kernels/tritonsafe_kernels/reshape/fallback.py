"""A strided copy in torch."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from tritonsafe_kernels.memory import allocate


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous copy of `x` with `shape`, which holds no -1."""
    return allocate(x.shape, x.dtype, x.device).copy_(x).view(tuple(shape))

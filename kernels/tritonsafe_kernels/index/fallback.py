"""Indexing in torch. `axes` and `indices` come from `keys.split`, which has checked them."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from tritonsafe_kernels.index.keys import advanced_key, check_range


def index(x: Tensor, axes: Sequence[int], indices: Sequence[Tensor]) -> Tensor:
    return x[advanced_key(axes, indices)]


def index_put_(x: Tensor, axes: Sequence[int], indices: Sequence[Tensor], value: Tensor) -> Tensor:
    x[advanced_key(axes, indices)] = value
    return x


def gather(x: Tensor, dim: int, index: Tensor, device: torch.device) -> Tensor:
    check_range(index, dim, x.shape[dim], wraps=False)
    return torch.gather(x, dim, index.to(x.device, torch.int64)).to(device)


def index_select(x: Tensor, dim: int, index: Tensor, device: torch.device) -> Tensor:
    check_range(index, dim, x.shape[dim], wraps=False)
    return torch.index_select(x, dim, index.to(x.device)).to(device)

"""Inputs on which kernels are checked, made without touching torch's random state."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator, Tuple

import torch
from torch import Tensor

from tritonsafe._dispatch.registry import Case

#: Our call, which takes the keyword `backend`, and torch's.
Calls = Tuple[Callable[..., Any], Callable[[], Any]]

#: One of each word size. Each dtype costs a compilation, which is most of the self-test's time.
_DTYPES = (torch.bool, torch.float16, torch.float32, torch.int64)


def scrambled(*shape: int, below: int, seed: int = 0) -> Tensor:
    """Integers in `[0, below)` with no simple pattern, on the CPU."""
    count = torch.arange(seed + 1, seed + 1 + math.prod(shape), dtype=torch.int64, device="cpu")
    return (count * count % 65521 * 40503 % 65537 % below).view(shape)


def values(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return scrambled(*shape, below=101).to(dtype).to(device)


def on_every_layout(
    calls: Callable[[Tensor], Calls],
) -> Callable[[torch.device, bool], Iterator[Case]]:
    """The `cases` of an op that moves values: `calls(matrix)` for each word size and layout."""

    def cases(device: torch.device, full_size: bool) -> Iterator[Case]:
        for dtype in _DTYPES:
            x = scrambled(20_011 if full_size else 211, 48, below=7).sub(3).relu().to(device, dtype)
            if dtype.is_floating_point:
                x[0, :3] = torch.tensor([math.nan, -0.0, math.inf])
            yield Case(f"{dtype}, contiguous", *calls(x))
            yield Case(f"{dtype}, transposed", *calls(x.t().contiguous().t()))

    return cases


def boxes(count: int, seed: int) -> Tensor:
    """Boxes of 3 to 33 px in a 100 px square, with corners that do not round cleanly."""
    numbers = scrambled(count, 4, below=997, seed=seed).float() / 997
    low = numbers[:, :2] * 100
    return torch.cat([low, low + 3 + numbers[:, 2:] * 30], 1)


def awkward_matching(device: torch.device) -> tuple[Tensor, Tensor]:
    """Boxes and anchors with ties, duplicates, an exact match, and overlaps of every size."""
    anchors = boxes(300, seed=0)
    anchors = anchors[anchors[:, 1].argsort()]
    anchors[200] = anchors[7]
    some = torch.cat([boxes(6, seed=5000), anchors[[7, 90, 90]], anchors[100:290:40] + 1.5])
    return some.to(device), anchors.to(device)

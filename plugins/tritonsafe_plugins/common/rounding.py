"""Giving a list of pairs the bits that they would have in stock's matrix.

On a CPU, torch's `pow` and `sigmoid` share a tensor out among its threads. Each thread takes whole
vectors, and finishes with scalar code that can round the other way. So an element's bits depend on
its place. On a GPU they do not.
"""

from __future__ import annotations

import math
from typing import Callable

import torch
from torch import Tensor

Elementwise = Callable[[Tensor], Tensor]

#: torch gives a thread no fewer elements than this.
_GRAIN = 32768

#: A multiple of the elements in each step of every vector loop.
_STEP = 64


def vectorised(function: Elementwise, values: Tensor) -> Tensor:
    """`function(values)`, with no element left to scalar code."""
    if not is_on_a_cpu(values):
        return function(values)
    padded = torch.cat([values.flatten(), values.new_ones(-values.numel() % _STEP)])
    found = torch.cat([function(piece) for piece in padded.split(_GRAIN)])
    return found[: values.numel()].view(values.shape)


def is_on_a_cpu(x: Tensor) -> bool:
    return not x.is_cuda


class Matrix:
    """The places in a contiguous `(rows, columns, depth)` tensor that is never built."""

    def __init__(self, rows: int, columns: int, depth: int = 1) -> None:
        self.columns, self.depth = columns, depth
        size = max(1, rows * columns * depth)
        share = math.ceil(size / min(torch.get_num_threads(), math.ceil(size / _GRAIN)))
        shares = [(start, min(start + share, size)) for start in range(0, size, share)]
        #: The end of each thread's share, in which it may use scalar code.
        self.tails = [(end - (end - start) % _STEP, end) for start, end in shares]
        self.tails = [(start, end) for start, end in self.tails if start < end]

    def in_tails(self, row: Tensor, column: Tensor) -> Tensor | None:
        """Which of these `(pairs,)` may have other bits than `vectorised` gives, if any may."""
        if not (self.tails and is_on_a_cpu(row)):
            return None
        starts = row.new_tensor([start // self.depth for start, _ in self.tails])
        ends = row.new_tensor([0, *(-(-end // self.depth) for _, end in self.tails)])
        place = row * self.columns + column
        found = (place < ends[torch.bucketize(place, starts, right=True)]).nonzero()[:, 0]
        return found if len(found) else None

    def apply(self, function: Elementwise, values: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """`function(matrix)[row, column]`, where `values` is `matrix[row, column]`.

        `row` and `column` are `(pairs,)`, and `values` is that or `(pairs, depth)`.
        """
        found = vectorised(function, values)
        near = self.in_tails(row, column)
        if near is None:
            return found
        within = torch.arange(self.depth, device=row.device)
        places = ((row[near] * self.columns + column[near])[:, None] * self.depth + within).view(-1)
        own = (near[:, None] * self.depth + within).view(-1)
        for start, end in self.tails:
            is_here = (start <= places) & (places < end)
            slots = places[is_here] - start + _STEP
            tail = values.new_ones(_STEP + end - start)
            tail[slots] = values.flatten()[own[is_here]]
            found.view(-1)[own[is_here]] = function(tail)[slots]
        return found

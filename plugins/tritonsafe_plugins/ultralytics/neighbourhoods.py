"""Grouping small objects by place, so that each group needs only a window of the mask features."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

#: Smaller cells would cost more in calls than they save in pixels.
_SMALLEST_CELL = 16


class Neighbourhood(NamedTuple):
    members: Tensor
    #: Each side is the whole image's, or else a power of two, by which one can divide exactly.
    rows: slice
    columns: slice

    @property
    def pixels(self) -> int:
        return int((self.rows.stop - self.rows.start) * (self.columns.stop - self.columns.start))


def everything(members: Tensor, shape: Sequence[int]) -> Neighbourhood:
    return Neighbourhood(members, slice(0, shape[0]), slice(0, shape[1]))


def neighbourhoods(boxes: Tensor, shape: Sequence[int]) -> Iterator[Neighbourhood]:
    """`boxes` are `(n, 4)` corners, in the pixels of `shape`.

    A window is two cells wide, where a cell is a power of two that its boxes do not outgrow.
    """
    height, width = shape
    boxes = boxes.float().nan_to_num().clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))
    first, end = boxes[:, :2].floor(), boxes[:, 2:].floor() + 1
    cell = (end - first).amax(1, keepdim=True).clamp(min=_SMALLEST_CELL).log2().ceil().exp2()
    sides = torch.minimum(2 * cell, boxes.new_tensor([width, height]))
    corners = torch.minimum(
        (first / cell).floor() * cell, boxes.new_tensor([width, height]) - sides
    )
    windows, groups = (
        torch.cat([corners, corners + sides], 1).long().unique(dim=0, return_inverse=True)
    )
    members = groups.sort(stable=True).indices.split(groups.bincount().tolist())
    for own, (left, top, right, bottom) in zip(members, windows.tolist()):
        yield Neighbourhood(own, slice(top, bottom), slice(left, right))

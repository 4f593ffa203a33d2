"""The matching of one image, and the stock code in pieces."""

from __future__ import annotations

from typing import Any, Callable, Container, Sequence

import torch
from torch import Tensor

from tritonsafe._dispatch import modes
from tritonsafe._ops.fused import FCOS
from tritonsafe._patches.pieces.chunking import padded
from tritonsafe_plugins.common import lists

_BYTES_PER_PAIR = 200


def distances(boxes: Tensor, points: Tensor) -> Tensor:
    """From each point to its box's left, top, right and bottom."""
    return torch.cat([points - boxes[:, :2], boxes[:, 2:] - points], 1)


def has_kernel(*tensors: Tensor) -> bool:
    """It computes in float32, as stock does unless something is float64."""
    device = tensors[0].device
    is_usual = all(x.dtype != torch.float64 and x.device == device for x in tensors)
    is_free = device.type == "cuda" and not modes.is_intercepted()
    return is_usual and is_free and FCOS.is_accelerated(device)


def in_one_launch(boxes: Tensor, points: Tensor, limits: Tensor, is_mmdet: bool) -> Any:
    return FCOS("triton", boxes.device, boxes.detach(), points.float(), limits.float(), is_mmdet)


def best_boxes(
    boxes: Tensor,
    points: Tensor,
    merit: Tensor,
    suits: Callable[[Tensor, Tensor, Tensor], Tensor],
    scratch: int,
) -> lists.BestBoxes:
    """`suits(box, point, farthest side)` is asked about each point inside each box."""

    def suited(box: Tensor, point: Tensor) -> tuple[Tensor]:
        sides = distances(boxes.index_select(0, box), points.index_select(0, point))
        return (lists.only(suits(box, point, sides.amax(1)), point),)

    best = lists.BestBoxes(len(points), boxes)
    size = lists.piece_size(boxes, scratch, _BYTES_PER_PAIR)
    for _, box, point in lists.pairs_in_turns(boxes, points, scratch):
        (suited_points,) = lists.in_pieces(suited, size, box, point)
        best.add(box, suited_points, merit.index_select(0, box))
    return best


def points_in_turns(
    call: Callable[[Tensor, list[int]], Sequence[Tensor]],
    levels: Sequence[int],
    most: int,
    like: Any,
    avoid: Container[int],
) -> list[Tensor]:
    """Joins `call(points, their number in each level)`, for about `most` points at a time.

    The stock code tells levels apart by their place, so each turn has a point from every level.
    """
    everything = lists.numbered(sum(levels), like).split(list(levels))
    turns = -(-sum(levels) // max(1, most))
    results: list[Tensor] = []
    for turn in range(turns):
        parts = [level[turn::turns] if turn < len(level) else level[:1] for level in everything]
        points = padded(torch.cat(parts), avoid)
        parts[-1] = points[sum(map(len, parts[:-1])) :]
        found = call(points, [len(part) for part in parts])
        results = results or [x.new_empty((sum(levels), *x.shape[1:])) for x in found]
        for result, x in zip(results, found):
            result[points] = x
    return results

"""FCOS's matching of one image: each point takes the smallest box that suits it.

A pair is listed if the point is in the box. No other can be chosen.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import (
    FCOS,
    is_intercepted,
    pad_to_safe_length,
    risky_lengths,
    run_in_pieces,
)
from tritonsafe_plugins.common import sparse
from tritonsafe_plugins.common.assigners import distances_to_sides
from tritonsafe_plugins.common.memory import PerImage


def has_kernel(*tensors: Tensor) -> bool:
    """It computes in float32, as stock does unless something is float64."""
    device = tensors[0].device
    is_usual = all(x.dtype != torch.float64 and x.device == device for x in tensors)
    is_free = device.type == "cuda" and not is_intercepted()
    return is_usual and is_free and FCOS.is_accelerated(device)


def in_one_launch(
    boxes: Tensor, points: Tensor, limits: Tensor, is_mmdet: bool
) -> tuple[Tensor, Tensor]:
    """Each point's box, and whether it is background, both `(points,)`.

    `limits` is `(points, 3)`: the radius around a box's centre, and the range of its farthest side.
    """
    points, limits = points.float(), limits.float()
    box, is_background = FCOS("triton", boxes.device, boxes.detach(), points, limits, is_mmdet)
    return box, is_background


def best_boxes(
    boxes: Tensor, points: Tensor, merit: Tensor, suits: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> sparse.BestBoxes:
    """For each of `(points, 2)`, the best of `(boxes, 4)` by their `(boxes,)` merit.

    `suits(box, point, farthest side)` is asked about each point inside each box.
    """

    def suited(box: Tensor, point: Tensor) -> tuple[Tensor]:
        sides = distances_to_sides(boxes.index_select(0, box), points.index_select(0, point))
        return (sparse.mask_indices(suits(box, point, sides.amax(1)), point),)

    best = sparse.BestBoxes(len(points), boxes)
    for _, box, point in sparse.pairs_in_turns(boxes, points):
        (suited_points,) = sparse.map_chunks(suited, sparse.chunk_size(boxes), box, point)
        best.add(box, suited_points, merit.index_select(0, box))
    return best


def by_points(
    stock: Callable[[Tensor, list[int]], Sequence[Tensor]],
    boxes: Tensor,
    points: Tensor,
    levels: Sequence[int],
    model: PerImage,
) -> list[Tensor]:
    """Joins the `(n, ...)` results of `stock(some points' indices, their number in each level)`.

    The stock code tells levels apart by their place, so each piece has a point from every level.
    """
    count, avoid = sum(levels), risky_lengths(boxes, points)
    of_levels = sparse.arange_like(count, points).split(list(levels))

    def attempt(most: int) -> list[Tensor]:
        pieces = math.ceil(count / most)
        results: list[Tensor] = []
        for piece in range(pieces):
            parts = [x[piece::pieces] if piece < len(x) else x[:1] for x in of_levels]
            some = pad_to_safe_length(torch.cat(parts), avoid)
            parts[-1] = some[sum(map(len, parts[:-1])) :]
            found = stock(some, [len(part) for part in parts])
            results = results or [x.new_empty((count, *x.shape[1:])) for x in found]
            for result, x in zip(results, found):
                result[some] = x
        return results

    return run_in_pieces(attempt, count, model.peak(max(1, len(boxes)), 1), points.device)

"""The picks of one image, and the box that each anchor goes to."""

from __future__ import annotations

from typing import Callable, Sequence

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_plugins.common import lists
from tritonsafe_plugins.common.fcos.algorithm import distances
from tritonsafe_plugins.common.lists import at, numbered, only

#: The overlap of an anchor that has no box, and the distance of one that is ignored.
FAR = 100_000_000


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[:, :2] + boxes[:, 2:4]) / 2


def nearest(
    boxes: Tensor,
    anchors: Tensor,
    levels: Sequence[int],
    k: int,
    ignored: Tensor | None,
    scratch: int,
) -> Tensor:
    """`(picks, boxes)`. Ties are common, and their order counts, so torch sees whole rows."""
    x, y = _centres(anchors).t().contiguous()

    def picks(centres: Tensor) -> tuple[Tensor]:
        away = (x - centres[:, :1]).square_().add_((y - centres[:, 1:]).square_()).sqrt_()
        if ignored is not None:
            away.masked_fill_(ignored, FAR)
        found, start = [], 0
        for count in levels:
            level = away[:, start : start + count]
            found.append(level.topk(min(k, count), largest=False).indices + start)
            start += count
        return (torch.cat(found, 1),)

    size = lists.piece_size(x, scratch, 8 * len(x))
    return lists.in_pieces(picks, size, _centres(boxes.detach()))[0].t().contiguous()


def best_aligned(
    boxes: Tensor,
    predicted: Tensor,
    measure: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    k: int,
    is_odd: Tensor,
    scratch: int,
) -> tuple[Tensor, ...]:
    """`(boxes, k)` picks, IoUs and metrics. `measure(box, anchor)` gives the last two for pairs."""
    count, size, found = len(predicted), lists.piece_size(boxes, scratch, 200), []
    for turn, box, anchor in lists.pairs_in_turns(boxes, predicted, scratch):
        iou, metric = lists.in_pieces(measure, size, box, anchor)
        rows = box - turn.start, anchor, metric, min(k, count), (len(turn), count)
        top, picks = lists.top_of_rows(*rows, zeros_matter=False, is_odd=is_odd, scratch=scratch)
        found.append((picks, at(iou, top, 0), at(metric, top, 0)))
    return tuple(map(torch.cat, zip(*found)))


def settle(boxes: Tensor, anchors: Tensor, picks: Tensor, overlaps: Tensor) -> tuple[Tensor, ...]:
    """From `(boxes, k)` picks, or -1: each anchor's box, its overlap, and its place among them."""
    box = numbered(len(picks), picks)[:, None].expand_as(picks).flatten()
    picks, overlaps = picks.flatten(), overlaps.flatten()
    is_inside = distances(boxes[box], _centres(anchors)[picks]).amin(1) > 0.01
    best = tritonsafe.best_pairs(only(is_inside, picks), overlaps, len(anchors))
    return at(box, best, -1), at(overlaps, best, -FAR), best

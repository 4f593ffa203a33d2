"""ATSS and TOOD: each box picks k anchors, and an anchor goes to its box of highest overlap.

ATSS still computes every distance, for a few boxes at a time. TOOD lists the pairs whose
prediction overlaps the box. The others have a metric of 0. Boxes and anchors are `(n, 4)` corners.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.experimental import risky_lengths, run_in_pieces, split_rows, stock_on_piece
from tritonsafe_plugins.common import memory, sparse
from tritonsafe_plugins.common.assigners import distances_to_sides
from tritonsafe_plugins.common.sparse import arange_like, mask_indices, take_or
from tritonsafe_plugins.mmdet.assigner import AssignCall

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

    size = sparse.chunk_size(x, 8 * len(x))
    return sparse.map_chunks(picks, size, _centres(boxes.detach()))[0].t().contiguous()


def best_aligned(
    boxes: Tensor,
    predicted: Tensor,
    measure: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    k: int,
    is_odd: Tensor,
) -> tuple[Tensor, ...]:
    """`(boxes, k)` picks, IoUs and metrics. `measure(box, anchor)` gives the last two for pairs."""
    count, size, found = len(predicted), sparse.chunk_size(boxes), []
    for turn, box, anchor in sparse.pairs_in_turns(boxes, predicted):
        iou, metric = sparse.map_chunks(measure, size, box, anchor)
        rows = box - turn.start, anchor, metric, min(k, count), (len(turn), count)
        top, picks = sparse.top_of_rows(*rows, zeros_matter=False, is_odd=is_odd)
        found.append((picks, take_or(iou, top, 0), take_or(metric, top, 0)))
    return tuple(map(torch.cat, zip(*found)))


def settle(boxes: Tensor, anchors: Tensor, picks: Tensor, overlaps: Tensor) -> tuple[Tensor, ...]:
    """From `(boxes, k)` picks, or -1: each anchor's box, its overlap, and its place among them."""
    box = arange_like(len(picks), picks)[:, None].expand_as(picks).flatten()
    picks, overlaps = picks.flatten(), overlaps.flatten()
    is_inside = distances_to_sides(boxes[box], _centres(anchors)[picks]).amin(1) > 0.01
    best = tritonsafe.best_pairs(mask_indices(is_inside, picks), overlaps, len(anchors))
    return take_or(box, best, -1), take_or(overlaps, best, -FAR), best


def assign_by_boxes(call: AssignCall) -> Any:
    """The stock code on some boxes at a time. Each prior keeps the piece that overlaps it most."""
    count, avoid = len(call.boxes), risky_lengths(call.tensors())

    def of_boxes(rows: slice) -> Any:
        labels = None if call.labels is None else call.labels[rows]
        return stock_on_piece(replace(call, boxes=call.boxes[rows], labels=labels))

    def attempt(most: int) -> Any:
        first, *others = split_rows(count, max(2, most), avoid=avoid)
        whole = of_boxes(first)
        for rows in others:
            part = of_boxes(rows)
            part.gt_inds += rows.start
            is_better = part.max_overlaps > whole.max_overlaps
            for name in ("gt_inds", "max_overlaps", "labels", "assign_metrics"):
                if (new := getattr(part, name, None)) is not None:
                    setattr(whole, name, torch.where(is_better, new, getattr(whole, name)))
        whole.num_gts = count
        return whole

    box_bytes = memory.FIXED_K.peak(1, len(call.priors))
    return run_in_pieces(attempt, count, box_bytes, call.priors.device)

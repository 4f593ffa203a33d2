"""The ops on pairs, against the boxes x anchors matrix."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases.scenes import Images
from tritonsafe_bench.contest import OURS, Case, Contender, Contest

_K = 13


def _finding(images: Images, device: torch.device) -> Contest:
    scene = images.scene(device)
    (x, y), (x1, y1, x2, y2) = scene.points.t().contiguous(), scene.boxes[:, :, None].unbind(1)

    def with_mask() -> Any:
        return ((x > x1) & (y > y1) & (x < x2) & (y < y2)).nonzero(as_tuple=True)

    ours = Contender(OURS, partial(tritonsafe.box_pairs, scene.boxes, scene.points))
    peer = Contender("mask and nonzero", with_mask, needs_bytes=3 * images.pairs)
    return Contest([ours, peer], has_backends=True)


def _choosing(op: str, images: Images, device: torch.device) -> Contest:
    """Results are compared by their values, since torch has ties of its own."""
    scene = images.scene(device)
    box, anchor = tritonsafe.box_pairs(scene.boxes, scene.points)
    values, shape = scene.logits[anchor, scene.labels[box]], (len(scene.boxes), len(scene.points))

    def with_matrix() -> Any:
        matrix = values.new_full(shape, -math.inf).index_put_((box, anchor), values)
        return (matrix.topk(_K) if op == "top_pairs" else matrix.max(0)).values

    def values_at(places: Tensor) -> Tensor:
        return values[places].masked_fill(places < 0, -math.inf)

    top = partial(tritonsafe.top_pairs, box, values, _K, shape[0])
    best = partial(tritonsafe.best_pairs, anchor, values, shape[1])
    ours = Contender(OURS, top if op == "top_pairs" else best, values_at)
    peer = Contender("the matrix", with_matrix, needs_bytes=4 * images.pairs)
    return Contest([ours, peer], has_backends=True)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for images in (Images([500]), Images([7]), Images([5000], 1280)):
        name = f"{images.counts[0]:,} boxes, {images.side} px"
        yield Case("box_pairs", name, partial(_finding, images, device))
        for op in ("top_pairs", "best_pairs"):
            yield Case(op, name, partial(_choosing, op, images, device))

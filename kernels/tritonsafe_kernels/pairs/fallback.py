"""The ops on pairs in plain torch, for any device."""

from __future__ import annotations

import torch
from torch import Tensor

from tritonsafe_kernels.pairs.keys import NO_PAIR, keys, numbers, ranks

#: For each element of the mask: a difference, its comparison, and the mask itself.
_BYTES_PER_TEST = 10

#: Earlier versions lack it, or warn that it is in beta.
_HAS_SCATTER_REDUCE = torch.__version__ >= (2, 2)  # type: ignore[operator]


def meets(boxes: Tensor, anchors: Tensor, margin: float) -> Tensor:
    """`(images, boxes, anchors)` bools. The last two columns of a point are its first two."""
    x1, y1, x2, y2 = boxes[:, :, None].unbind(3)
    own = anchors[:, None]
    mask = own[..., -2] - x1 > margin
    mask &= own[..., -1] - y1 > margin
    mask &= x2 - own[..., 0] > margin
    mask &= y2 - own[..., 1] > margin
    return mask


def whole_box_pairs(boxes: Tensor, anchors: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    box, anchor = meets(boxes, anchors, margin).flatten(0, 1).nonzero().t().contiguous()
    return box, anchor


def box_pairs(boxes: Tensor, anchors: Tensor, margin: float, scratch: int) -> tuple[Tensor, Tensor]:
    """`boxes` is `(images, G, 4)`. `anchors` has as many images, or one that they all share."""
    images, count = boxes.shape[:2]
    if len(anchors) == 1:
        boxes = boxes.reshape(1, images * count, 4)
    rows = max(1, scratch // (_BYTES_PER_TEST * max(1, anchors.shape[1])))
    if images * count <= rows:
        return whole_box_pairs(boxes, anchors, margin)
    found, together = [], max(1, rows // boxes.shape[1])
    for image in range(0, len(boxes), together):
        some = slice(image, image + together)
        for start in range(0, boxes.shape[1], rows):
            box, anchor = whole_box_pairs(boxes[some, start : start + rows], anchors[some], margin)
            found.append((box + (image * count + start), anchor))
    box, anchor = map(torch.cat, zip(*found))
    return box, anchor


def top_pairs(groups: Tensor, values: Tensor, k: int, count: int) -> Tensor:
    """Unlike the other implementations, this takes `groups` in any order."""
    groups = groups.clamp(-1, count)
    order = torch.sort(groups * 2**32 - ranks(values), stable=True).indices
    edges = torch.searchsorted(groups[order], torch.arange(count + 1, device=groups.device))
    slots = edges[:-1, None] + torch.arange(k, device=groups.device)
    with_none = torch.cat([order, order.new_full((1,), -1)])
    return with_none[slots.masked_fill_(slots >= edges[1:, None], -1)]


def best_pairs(groups: Tensor, values: Tensor, count: int) -> Tensor:
    if not _HAS_SCATTER_REDUCE:
        return top_pairs(groups, values, 1, count)[:, 0]
    best = groups.new_full((count + 2,), NO_PAIR)
    best.scatter_reduce_(0, groups.clamp(-1, count).add_(1), keys(values), "amax")
    return numbers(best[1:-1])

"""The assigner's overlaps in pieces, for pairs that are too many to go in one call."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import (
    map_pieces,
    pad_to_safe_length,
    risky_lengths,
    scratch_bytes,
    split_rows,
)
from tritonsafe_plugins.common.memory import CACHE_BYTES
from tritonsafe_plugins.common.padded_batch import PaddedBatch
from tritonsafe_plugins.common.task_aligned import Pairs
from tritonsafe_plugins.ultralytics.neighbourhoods import neighbourhoods

#: What the stock IoU functions need for each pair.
_IOU_BYTES = 200

#: YOLO26's segment assigner compares the masks of each box's best anchors, at most this many.
ANCHORS_WITH_MASKS = 30

#: A small box is grown until it has about this many anchors.
_FEWEST_ANCHORS = 4

#: Stock multiplies as many images at once as have this many logits.
LOGITS_AT_ONCE = 2**27

#: This many boxes of an image go through the stock code too, as a check on the windows.
_SAMPLED = 8


def _pixels(call: PaddedBatch) -> int:
    masks = call.options.get("gt_masks")
    return 0 if masks is None else int(masks.shape[-2] * masks.shape[-1])


def mask_bytes(boxes: int, anchors: int, pixels: int) -> int:
    return pixels * (5 * boxes + 13 * min(anchors, ANCHORS_WITH_MASKS * boxes))


def least_mask_bytes(call: PaddedBatch) -> int:
    """What stock's masks need on a CPU before the pairs are known, or 0 if it compares none."""
    images, boxes, anchors = call.shape
    anchors, pixels = min(anchors, _FEWEST_ANCHORS * boxes), _pixels(call)
    if not (anchors and pixels and call.boxes.device.type == "cpu"):
        return 0
    at_once = min(images, max(1, LOGITS_AT_ONCE // (anchors * pixels)))
    return at_once * mask_bytes(boxes, anchors, pixels)


def peak_bytes(call: PaddedBatch, pairs: Pairs) -> int:
    images, boxes, anchors = pairs.shape
    need = len(pairs.row) * _IOU_BYTES
    if pixels := _pixels(call):  # it has a matrix of its own, too
        need += 5 * images * boxes * anchors + mask_bytes(
            boxes, min(anchors, len(pairs.row)), pixels
        )
    return need


def in_pieces(
    iou: Callable[..., Tensor], call: PaddedBatch, pairs: Pairs, is_known: bool
) -> Tensor:
    """`(pairs,)` overlaps, for some boxes of one image at a time.

    `iou` takes a call, and its pairs' images, boxes and anchors.
    """
    images, count, anchors = pairs.shape
    pixels, found = _pixels(call), []
    box_bytes = anchors * (5 if pixels else _IOU_BYTES) + mask_bytes(1, anchors, pixels)
    avoid = () if is_known else risky_lengths(call.scores, call.predicted, call.options)

    def stock(image: int, box: Tensor, anchor: Tensor) -> Tensor:
        members, places, counts = box.unique_consecutive(return_inverse=True, return_counts=True)
        ends = [0, *counts.cumsum(0).tolist()]

        def of_boxes(rows: slice) -> Tensor:
            own = slice(ends[rows.start], ends[rows.stop])
            piece = call.one_image(image, pad_to_safe_length(members[rows], avoid))
            return iou(piece, box[own] * 0, places[own] - rows.start, anchor[own])

        return torch.cat(map_pieces(of_boxes, len(members), box_bytes, box.device))

    edges = torch.searchsorted(pairs.row, torch.arange(images + 1).to(pairs.row) * count).tolist()
    for image, (first, end) in enumerate(zip(edges, edges[1:])):
        box, anchor = pairs.box[first:end], pairs.anchor[first:end]
        if first == end:
            continue
        if is_known and pixels and box.device.type == "cpu":  # a GPU would pay for the launches
            ours = _in_windows(call, image, box, anchor)
            sampled = torch.isin(box, box[:: len(box) // _SAMPLED + 1])
            if torch.allclose(ours[sampled], stock(image, box[sampled], anchor[sampled])):
                found.append(ours)
                continue
        found.append(stock(image, box, anchor))
    return torch.cat(found)


def _in_windows(call: PaddedBatch, image: int, box: Tensor, anchor: Tensor) -> Tensor:
    """The mean of box and mask IoU. Stock compares all masks with all, over the whole image.

    An intersection needs only the pixels near the object, and an area those near the prediction.
    `box`, `anchor` and the result are `(pairs,)`.
    """
    assigner, options = call.owner, call.options
    iou = assigner.iou_calculation(call.boxes[image, box], call.predicted[image, anchor])
    scores = call.scores[image, anchor, call.labels[image, box, 0].long()]
    chosen = best_pairs(assigner, scores, iou, box, anchor, len(call.points))
    anchors, of_anchor = anchor[chosen].unique(return_inverse=True)
    objects, of_object = box[chosen].unique(return_inverse=True)
    proto, weights = options["proto"][image], options["pd_coef"][image, anchors]
    corners = call.predicted[image, anchors] * options["mask_scale"][image]

    def truth(objects: Tensor, *window: slice) -> Tensor:
        return options["gt_masks"][(slice(image, image + 1), objects, *window)][0]

    def count(boxes: Tensor, anchors: Tensor, objects: Tensor | None = None) -> Tensor:
        """Each anchor's pixels that are near its entry in `boxes`, and in its object's mask."""
        found = torch.zeros(len(boxes))
        for members, rows, columns in neighbourhoods(boxes, proto.shape[1:]):
            features = proto[:, rows, columns]
            y, x = (torch.arange(span.start, span.stop) for span in (rows, columns))
            for some in members.split(
                max(1, min(scratch_bytes(), CACHE_BYTES) // (6 * features[0].numel()))
            ):
                left, top, right, bottom = corners[anchors[some], :, None].unbind(1)
                masks = (weights[anchors[some]] @ features.flatten(1) > 0).view(-1, len(y), len(x))
                masks &= ((x >= left) & (x < right))[:, None]
                masks &= ((y >= top) & (y < bottom))[..., None]
                if objects is not None:
                    masks &= truth(objects[some], rows, columns)
                found[some] = _pixel_counts(masks)
        return found

    extents, areas = torch.zeros(len(objects), 4), torch.zeros(len(objects))
    for run in split_rows(len(objects), max(1, min(scratch_bytes(), CACHE_BYTES) // _pixels(call))):
        masks = truth(objects[run])
        extents[run], areas[run] = _extents(masks), _pixel_counts(masks)
    shared = count(extents[of_object], of_anchor, box[chosen])
    union = areas[of_object] + count(corners, torch.arange(len(anchors)))[of_anchor] - shared
    of_masks = torch.zeros_like(iou).index_put_((chosen,), (shared / union.clamp(min=1)).to(iou))
    return (iou + of_masks) / 2


def best_pairs(
    assigner: Any, scores: Tensor, iou: Tensor, box: Tensor, anchor: Tensor, anchors: int
) -> Tensor:
    """The indices of those whose masks count, on a CPU. The tensors are `(pairs,)`.

    A box with few enough pairs keeps them all. Any other gets stock's row of all the anchors, since
    `topk` breaks ties by place.
    """
    metric = (scores.pow(assigner.alpha) * iou.pow(assigner.beta) + assigner.eps).to(iou)
    most, is_chosen = min(3 * assigner.topk, anchors), torch.ones_like(box, dtype=torch.bool)
    is_contested = box.bincount() > most
    is_contested[box[metric <= 0]] = True
    contested = is_contested[box].nonzero()[:, 0]
    row = is_contested.cumsum(0)[box[contested]] - 1
    rows_at_once = max(1, min(scratch_bytes(), CACHE_BYTES) // (5 * anchors))
    for first in range(0, int(is_contested.sum()), rows_at_once):
        is_here = (row >= first) & (row < first + rows_at_once)
        own = contested[is_here]
        at = row[is_here] - first, anchor[own]
        rows = iou.new_zeros(int(at[0].max()) + 1, anchors).index_put_(at, metric[own])
        is_best = torch.zeros_like(rows, dtype=torch.bool).scatter_(
            1, rows.topk(most).indices, True
        )
        is_chosen[own] = is_best[at]
    return is_chosen.nonzero()[:, 0]


def _pixel_counts(masks: Tensor) -> Tensor:
    """`(n,)`. torch's sum of bools would first make them 64 bits wide."""
    return torch.from_numpy(masks.flatten(1).numpy().view(np.uint8).sum(1, np.int32)).float()


def _extents(masks: Tensor) -> Tensor:
    """From `(n, height, width)` to the `(n, 4)` corners around each mask's pixels."""
    columns, rows = (masks.view(torch.uint8).amax(axis) for axis in (1, 2))
    lasts = [(x * torch.arange(x.shape[1])).amax(1) for x in (columns, rows)]
    return torch.stack([columns.argmax(1), rows.argmax(1), *lasts], 1).float()

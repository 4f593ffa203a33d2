"""`SegTaskAlignedAssigner.pair_overlaps` on a CPU: the mean of box and mask IoU, for each pair.

Stock intersects every object's mask with every predicted mask, over the whole image. Only the
listed pairs count, and a predicted mask is blank outside its box. The logits still come from a
product of stock's shapes, since its rounding decides their signs.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tritonsafe.experimental import Call, KnownCode, Recognizer, Traits
from tritonsafe_plugins.common.counting import EXACT_PIXELS
from tritonsafe_plugins.common.installed import class_of
from tritonsafe_plugins.common.mask_loss.loss import scattered
from tritonsafe_plugins.ultralytics.cropping import kept_windows, probe_boxes
from tritonsafe_plugins.ultralytics.logits import Product, is_plain_float32
from tritonsafe_plugins.ultralytics.overlaps import (
    ANCHORS_WITH_MASKS,
    LOGITS_AT_ONCE,
    best_pairs,
    mask_bytes,
)

#: On smaller features, stock's whole masks take less time than a call for each pair.
_FEWEST_PIXELS = 64 * 64


@dataclass(eq=False)
class OverlapsCall(Call):
    op = "assign"

    #: Each pair's image, box and anchor.
    pairs: tuple[Tensor, ...]
    #: `(images, boxes, 4)`, `(images, anchors, 4)`, `(images, anchors, classes)` and
    #: `(images, boxes, 1)`.
    boxes: Tensor
    predicted: Tensor
    scores: Tensor
    labels: Tensor
    #: `(images, anchors, channels)`, and the `(images, 1)` scale from boxes to `features`.
    weights: Tensor
    scale: Tensor
    #: `(images, channels, height, width)`, and the `(images, boxes, height, width)` labels.
    features: Tensor
    masks: Tensor

    def stock(self) -> Any:
        of_boxes = self.pairs, self.boxes, self.predicted, self.scores, self.labels
        of_masks = self.weights, self.scale, self.features, self.masks
        return self.function(self.owner, *of_boxes, *of_masks)

    def peak_bytes(self) -> float:
        images, boxes, *size = self.masks.shape
        anchors = min(self.predicted.shape[1], len(self.pairs[0]) // images)
        return anchors and images * mask_bytes(boxes, anchors, math.prod(size))

    def describe(self) -> str:
        return f"the overlaps of {len(self.pairs[0]):,} pairs"

    def is_exact(self) -> bool:
        images, boxes, height, width = self.masks.shape
        return (
            is_plain_float32(self.features, self.weights, self.boxes, self.predicted, self.scores)
            and self.masks.dtype == torch.bool
            and self.features.shape[-2:] == (height, width)
            and height * width < EXACT_PIXELS
            and (self.owner.bs, self.owner.n_max_boxes) == (images, boxes) == self.boxes.shape[:2]
            and RECOGNIZER.is_known(self)
        )


def read(
    function: FunctionType,
    assigner: Any,
    indices: Any,
    gt_bboxes: Tensor,
    pd_bboxes: Tensor,
    scores: Tensor,
    labels: Tensor,
    pd_coef: Tensor,
    mask_scale: Tensor,
    proto: Tensor,
    gt_masks: Any,
    **options: Any,
) -> OverlapsCall | None:
    """The names are stock's, since most are passed by keyword."""
    if options or torch.is_grad_enabled() or not isinstance(gt_masks, Tensor) or gt_masks.is_cuda:
        return None
    if math.prod(proto.shape[-2:]) < _FEWEST_PIXELS:
        return None
    of_boxes = indices, gt_bboxes, pd_bboxes, scores, labels
    return OverlapsCall(function, assigner, *of_boxes, pd_coef, mask_scale, proto, gt_masks)


def in_boxes(call: OverlapsCall, _: Traits) -> Tensor:
    """`(pairs,)`."""
    assigner, (image, box, anchor) = call.owner, call.pairs
    base: Any = super(class_of(call.function), assigner)
    iou: Tensor = base.pair_overlaps(call.pairs, call.boxes, call.predicted)
    scores = call.scores[image, anchor, call.labels[image, box, 0].long()]
    row = image * call.boxes.shape[1] + box
    chosen = best_pairs(assigner, scores, iou, row, anchor, call.predicted.shape[1])

    own = [chosen[image[chosen] == number] for number in range(len(call.boxes))]
    anchors, of_pair = zip(*(anchor[pairs].unique(return_inverse=True) for pairs in own))
    of_masks = torch.zeros_like(iou)
    for number, logits in _logits(call, anchors):
        boxes = call.predicted[number, anchors[number]] * call.scale[number]
        pairs = torch.stack([box[own[number]], of_pair[number]], 1)
        of_masks[own[number]] = _mask_iou(call.masks[number], logits, boxes, pairs)
    return (iou + of_masks) / 2


def _logits(call: OverlapsCall, anchors: tuple[Tensor, ...]) -> Iterator[tuple[int, Tensor]]:
    """Each image that has anchors, and their `(anchors, height, width)` logits.

    As in stock, the fullest images come first, and those of one product are padded to its first.
    """
    size = call.features.shape[-2:]
    waiting = torch.tensor([len(x) for x in anchors], device="cpu").argsort(descending=True)
    while len(waiting) and (most := len(anchors[waiting[0]])):
        count = max(1, LOGITS_AT_ONCE // (most * math.prod(size)))
        group, waiting = waiting[:count], waiting[count:]
        weights = pad_sequence([call.weights[x, anchors[x]] for x in group], batch_first=True)
        products = Product.apply(weights, call.features[group].flatten(2))
        for image, logits in zip(group.tolist(), products):
            if len(anchors[image]):
                yield image, logits[: len(anchors[image])].view(-1, *size)


def _mask_iou(truth: Tensor, logits: Tensor, boxes: Tensor, pairs: Tensor) -> Tensor:
    """`(pairs,)`. A row of `pairs` has an index of `truth`, and one of `logits` and `boxes`."""
    windows = [
        (slice(top, bottom), slice(left, right))
        for left, top, right, bottom in kept_windows(boxes, logits.shape[1:]).tolist()
    ]
    labelled = list(truth.numpy())
    predicted = [values[window] > 0 for values, window in zip(logits.numpy(), windows)]
    shared = _areas(labelled[x][windows[y]] & predicted[y] for x, y in pairs.tolist())
    union = _areas(labelled)[pairs[:, 0]] + _areas(predicted)[pairs[:, 1]] - shared
    return shared / union.clamp(min=1)


def _areas(masks: Any) -> Tensor:
    return torch.from_numpy(np.fromiter(map(np.count_nonzero, masks), np.float32))


def _probes(call: OverlapsCall, _: Traits, __: torch.device) -> Iterator[OverlapsCall]:
    """The middle image has no pairs, and some boxes have more than count, with ties among them."""
    anchors, twin = 4 * ANCHORS_WITH_MASKS, copy.copy(call.owner)
    vars(twin).update(bs=3, n_max_boxes=4, iou_calculation=lambda x, y: (x - y)[:, 0].gt(0) / 2)
    is_pair = scattered(3, 4, anchors, seed=0) < torch.linspace(-0.9, 0.9, 4)[:, None]
    is_pair[1] = False
    predicted = probe_boxes(3 * anchors).view(3, anchors, 4) * 4
    predicted[:, ::2] = (predicted[:, ::2] / 4).round() * 4
    yield replace(
        call,
        owner=twin,
        pairs=is_pair.nonzero(as_tuple=True),
        boxes=predicted[:, :4] + 1,
        predicted=predicted,
        scores=scattered(3, anchors, 2, seed=1).abs(),
        labels=scattered(3, 4, 1, seed=2).gt(0).float(),
        weights=(scattered(3, anchors, 8, seed=3) * 2).round(),
        scale=torch.full((3, 1), 0.25),
        features=(scattered(3, 8, 10, 12, seed=5) * 2).round(),
        masks=scattered(3, 4, 10, 12, seed=6) > 0,
    )


RECOGNIZER: Recognizer[OverlapsCall] = Recognizer(
    known=KnownCode(__name__, "mask_overlaps"),
    methods=("pair_overlaps",),
    attributes=("topk", "alpha", "beta", "eps"),
    ignored=("autocast",),
    borrowed=("iou_calculation",),
    probes=_probes,
)

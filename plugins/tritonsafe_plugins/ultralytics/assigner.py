"""`TaskAlignedAssigner` on a list of pairs. Overlaps come from the installed code, a fork's too."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.experimental import KnownCode, Recognizer, Traits, Workload, stock_or_rescue
from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_plugins.common import memory, padded_batch, sparse, task_aligned
from tritonsafe_plugins.common.assigners import require_float32
from tritonsafe_plugins.common.installed import bare_instance, class_of
from tritonsafe_plugins.common.padded_batch import PaddedBatch
from tritonsafe_plugins.common.task_aligned import Pairs
from tritonsafe_plugins.ultralytics import candidates, overlaps, probing
from tritonsafe_plugins.ultralytics.traits import (
    CALLS_IOU_CALCULATION,
    CALLS_PAIR_OVERLAPS,
    COMPARES_ALL_PAIRS,
    LISTS_PAIRS,
    PASSES_SCORES,
    ROTATED,
)

RECOGNIZER: Recognizer[YoloCall] = Recognizer(
    known=KnownCode(__name__, "assigner"),
    methods=(
        "get_pos_mask",
        "select_candidates_in_gts",
        "get_box_metrics",
        "select_topk_candidates",
        "select_highest_overlaps",
        "get_targets",
    ),
    attributes=(
        "topk",
        "topk2",
        "num_classes",
        "alpha",
        "beta",
        "eps",
        "stride",
        "stride_val",
        "level_range",
    ),
    ignored=("xywh2xyxy", "xywhr2xyxyxyxy", "xyxy2xywh", "autocast", "crop_mask"),
    borrowed=("iou_calculation", "pair_overlaps", "bbox_iou"),
    borrows_nothing_with=COMPARES_ALL_PAIRS,  # ours then relies on an IoU of 0 for boxes apart
    rule_sets=probing.rule_sets,
    probes=probing.probes,
    probes_on_gpu=True,
)


@dataclass(eq=False)
class YoloCall(PaddedBatch):
    def stock(self) -> Any:
        tensors = self.scores, self.predicted, self.points, self.labels, self.boxes, self.mask
        with _sized_for(self):
            return self.function(self.owner, *tensors, **self.options)

    def peak_bytes(self) -> float:
        images, boxes, anchors = self.shape
        of_boxes = boxes and self._model().peak(images, boxes, anchors, self.scores.shape[-1])
        return max(of_boxes, overlaps.least_mask_bytes(self))

    def is_exact(self) -> bool:
        """With `min_memory`, 8.0.31 to 8.0.51 round each image on its own."""
        return not 0 < getattr(self.owner, "roll_out_thr", 0) < self.boxes.shape[1]

    def _model(self) -> memory.PerBatch:
        traits = RECOGNIZER.listed_traits(self)
        if COMPARES_ALL_PAIRS in traits:
            return memory.YOLO_ALL_PAIRS
        if self.boxes.shape[-1] == 5:
            return memory.YOLO_ROTATED
        # The segment assigner, which is passed the scores, has a matrix of its own.
        is_lean = LISTS_PAIRS in traits and PASSES_SCORES not in traits
        return memory.YOLO if is_lean else memory.YOLO_DENSE


def read(
    function: FunctionType,
    assigner: Any,
    scores: Tensor,
    predicted: Tensor,
    points: Tensor,
    labels: Tensor,
    boxes: Tensor,
    mask: Tensor,
    **options: Any,
) -> YoloCall:
    call = YoloCall(function, assigner, scores, predicted, points, labels, boxes, mask, options)
    return padded_batch.counted(call)


def examples(function: FunctionType) -> list[YoloCall]:
    """One for the class, and one for each subclass in its module."""
    base = class_of(function)
    classes = (x for x in function.__globals__.values() if isinstance(x, type))
    assigners = (bare_instance(x, **vars(base())) for x in classes if issubclass(x, base))
    return [YoloCall.example(function, assigner) for assigner in assigners]


def count_if_empty(most_boxes: int) -> int:
    """For `forward`, since a batch with no boxes never reaches `_forward`."""
    if most_boxes == 0:
        count_boxes(0)
    return most_boxes


@torch.no_grad()
def assign_sparse(call: YoloCall, traits: Traits) -> tuple[Tensor, ...]:
    """Each anchor's label, box, scores, whether it is foreground, and its box's index.

    All five start with the axes `(images, anchors)`.
    """
    assigner = call.owner
    require_float32(boxes=call.boxes, predictions=call.predicted)
    if call.boxes.shape[-1] != (5 if ROTATED in traits else 4):
        raise Mismatch("the boxes have another format than the probes'")
    if call.options and CALLS_PAIR_OVERLAPS not in traits:
        raise Mismatch("it is given an argument that the plugin does not take")

    if COMPARES_ALL_PAIRS in traits:
        is_real = call.mask[..., 0].bool()
        pairs = Pairs.overlapping(call.boxes, is_real, call.points, call.predicted)
    else:
        pairs = Pairs(*candidates.inside(call, traits), call.shape)

    iou, scores = _overlaps(call, traits, pairs), pairs.scores(call.scores, call.labels)
    power = Tensor.pow if LISTS_PAIRS in traits else pairs.power
    metric = power(scores, assigner.alpha) * power(iou, assigner.beta)
    require_float32(overlaps=iou, metrics=metric)
    is_odd = (torch.minimum(iou, metric) < 0).any()
    if COMPARES_ALL_PAIRS in traits:
        is_odd |= sparse.spoils_other_pairs(call.boxes, call.predicted, call.scores)

    second_k = getattr(assigner, "topk2", assigner.topk)
    top_k = task_aligned.TopK(
        assigner.topk,
        scale=lambda metric, best, best_iou: metric * best_iou / (best + assigner.eps),
        second_k=None if second_k == assigner.topk else second_k,
    )
    found = task_aligned.assign(pairs, iou, metric, top_k, is_odd)
    labels = found.of_boxes(call.labels[..., 0].long().clamp(min=0))
    scores = found.scores(labels, assigner.num_classes)
    return labels, found.of_boxes(call.boxes), scores, found.is_foreground, found.box


def _overlaps(call: YoloCall, traits: Traits, pairs: Pairs) -> Tensor:
    """`(pairs,)`, in one call as stock does it, unless that does not fit."""
    iou = partial(_installed_iou, traits)

    def in_pieces() -> Tensor:
        is_known = not RECOGNIZER.survey_with_borrowed(call).unknown
        return overlaps.in_pieces(iou, call, pairs, is_known)

    size, peak = f"the overlaps of {len(pairs.row):,} pairs", overlaps.peak_bytes(call, pairs)
    return stock_or_rescue(
        Workload(call.op, size, peak, call.boxes.device, call.box_count()),
        stock=partial(iou, call, pairs.image, pairs.box, pairs.anchor),
        rescue=in_pieces,
        done="computed them in pieces",
        is_step=True,
    )


def _installed_iou(
    traits: Traits, call: PaddedBatch, image: Tensor, box: Tensor, anchor: Tensor
) -> Tensor:
    """The overlaps of the pairs that have those indices. All four are `(pairs,)`."""
    assigner, scope = call.owner, call.function.__globals__
    with _sized_for(call):
        if CALLS_PAIR_OVERLAPS in traits:
            options = dict(call.options)
            if PASSES_SCORES in traits:
                options.update(scores=call.scores, labels=call.labels)
            indices = image, box, anchor
            return assigner.pair_overlaps(indices, call.boxes, call.predicted, **options)

        boxes, predicted = call.boxes[image, box], call.predicted[image, anchor]
        if CALLS_IOU_CALCULATION in traits:
            return assigner.iou_calculation(boxes, predicted)
        if not hasattr(assigner, "get_box_metrics"):  # it has been renamed
            if ROTATED in traits:
                return scope["probiou"](boxes, predicted).view(-1).clamp(min=0)
            return scope["bbox_iou"](boxes, predicted, False, CIoU=True).view(-1).clamp(min=0)

        # Before 8.0.235 the IoU has no method of its own, so each pair is given as an image.
        vars(assigner).update(bs=len(boxes), n_max_boxes=1, roll_out=False)
        ones = boxes.new_ones((len(boxes), 1, 1))
        mask = () if COMPARES_ALL_PAIRS in traits else (ones,)
        _, iou = assigner.get_box_metrics(ones, predicted[:, None], ones * 0, boxes[:, None], *mask)
        return iou.view(-1)


@contextlib.contextmanager
def _sized_for(call: PaddedBatch) -> Iterator[None]:
    """Stock reads the batch's size from the assigner, and a copy would lose a fork's state."""
    assigner, (images, boxes, _) = call.owner, call.shape
    before = {name: getattr(assigner, name, None) for name in ("bs", "n_max_boxes")}
    vars(assigner).update(bs=images, n_max_boxes=boxes)
    try:
        yield
    finally:
        vars(assigner).update(before)

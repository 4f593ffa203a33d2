"""`TaskAlignedAssigner`, which YOLO-NAS and PP-YOLOE train with."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Collection, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import TASK_ALIGNED, KnownCode, Recognizer, Traits, fused
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.task_aligned.fallback import MARGIN
from tritonsafe_plugins.common import memory, padded_batch, scenes, sparse, task_aligned
from tritonsafe_plugins.common.assigners import require_float32
from tritonsafe_plugins.common.installed import class_of
from tritonsafe_plugins.common.padded_batch import PaddedBatch


@dataclass(eq=False)
class YoloNasCall(PaddedBatch):
    #: The number of anchors on each level.
    levels: Sequence[int]
    #: The label of an anchor that has no box.
    background: int

    def stock(self) -> Any:
        anchors = self.scores, self.predicted, self.points, self.levels
        truth = self.labels, self.boxes, self.mask, self.background
        return self.function(self.owner, *anchors, *truth, **self.options)

    def peak_bytes(self) -> float:
        images, boxes, anchors = self.shape
        return boxes and memory.YOLO_NAS.peak(images, boxes, anchors, self.scores.shape[-1])


def read(
    function: FunctionType,
    assigner: Any,
    scores: Tensor,
    predicted: Tensor,
    points: Tensor,
    levels: Sequence[int],
    labels: Tensor,
    boxes: Tensor,
    mask: Tensor | None,
    background: int,
    **options: Any,
) -> YoloNasCall:
    tensors = scores, predicted, points, labels, boxes, mask
    return padded_batch.counted(
        YoloNasCall(function, assigner, *tensors, options, levels, background)
    )


def examples(function: FunctionType) -> list[YoloNasCall]:
    return [YoloNasCall.example(function, class_of(function)())]


def _probes(call: YoloNasCall, _: Traits, device: torch.device) -> list[YoloNasCall]:
    small = padded_batch.probe(call, scenes.CLASSES, device)
    return [replace(small, levels=scenes.LEVELS, background=scenes.CLASSES)]


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "assigner"),
    attributes=("topk", "alpha", "beta", "eps"),
    probes=_probes,
    probes_on_gpu=True,
)


def _topk_sizes(call: YoloNasCall) -> Collection[int]:
    sizes = padded_batch.topk_sizes(call)
    is_usual = (
        sizes
        and call.background == call.scores.shape[2]
        and call.labels.dtype == torch.int64
        and call.boxes.shape[2] == 4
    )
    return sizes if is_usual else ()


@fused(TASK_ALIGNED, RECOGNIZER, _topk_sizes)
def assign_fused(call: YoloNasCall, _: Traits) -> tuple[Tensor, Tensor, Tensor]:
    """As `assign_sparse`."""
    rules = padded_batch.kernel_rules(
        call,
        compares_all_pairs=True,
        least_metric=MARGIN if call.mask is None else None,
        divides_first=True,
        background=call.background,
    )
    found = padded_batch.launch(padded_batch.kernel_batch(call), rules)
    return found.labels, found.corners, found.weights


def assign_sparse(call: YoloNasCall, _: Traits) -> tuple[Tensor, Tensor, Tensor]:
    """For each image and anchor: its label, its box and its scores."""
    assigner, scores, predicted = call.owner, call.scores, call.predicted
    labels, boxes, mask, classes = call.labels, call.boxes, call.mask, scores.shape[2]
    require_float32(boxes=boxes, predictions=predicted)
    if call.background != classes or labels.dtype != torch.int64:
        raise Mismatch("the background is not the last class, or the labels are not int64")

    is_real = torch.ones_like(boxes[..., 0]).bool() if mask is None else mask[..., 0].bool()
    pairs = task_aligned.Pairs.overlapping(boxes, is_real, call.points, predicted)
    iou = _overlaps(call, pairs)
    metric = pairs.power(pairs.scores(scores, labels), assigner.alpha)
    metric = metric * pairs.power(iou, assigner.beta)
    require_float32(metrics=metric)

    top_k = task_aligned.TopK(
        assigner.topk,
        scale=lambda metric, best, best_iou: metric / (best + assigner.eps) * best_iou,
        least_metric=MARGIN if mask is None else None,
    )
    is_odd = sparse.spoils_other_pairs(boxes, predicted, scores) | (labels < 0).any()
    found = task_aligned.assign(pairs, iou, metric, top_k, is_odd)
    own = found.of_boxes(labels[..., 0])
    assigned = own.masked_fill(~found.is_foreground, classes)
    return assigned, found.of_boxes(boxes), found.scores(own, classes)


def _overlaps(call: YoloNasCall, pairs: task_aligned.Pairs) -> Tensor:
    """`(pairs,)`, from the installed function, to which each pair is given as an image."""
    iou = call.function.__globals__.get("batch_iou_similarity", _iou)
    boxes, predicted = call.boxes.flatten(0, 1), call.predicted.flatten(0, 1)

    def of_pairs(row: Tensor, cell: Tensor) -> tuple[Tensor]:
        first, second = boxes.index_select(0, row), predicted.index_select(0, cell)
        return (iou(first[:, None], second[:, None]).view(-1),)

    return sparse.map_chunks(of_pairs, sparse.chunk_size(boxes), pairs.row, pairs.cell)[0]


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """Of two `(..., 4)`, for code whose own function has another name."""
    low = torch.maximum(first[..., :2], second[..., :2])
    common = torch.cat([low, torch.minimum(first[..., 2:], second[..., 2:])], -1)
    own, other, both = ((x[..., 2:] - x[..., :2]).relu().prod(-1) for x in (first, second, common))
    return both / (own + other - both + 1e-9)

"""`TaskAlignedAssigner`, which YOLO-NAS and PP-YOLOE train with."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.task_aligned.fallback import MARGIN
from tritonsafe_plugins.common import lists, scenes
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.assigner import require_float32
from tritonsafe_plugins.common.task_aligned import algorithm as task_aligned
from tritonsafe_plugins.common.task_aligned import memory
from tritonsafe_plugins.common.task_aligned.assigner import TaskAligned
from tritonsafe_plugins.common.task_aligned.fused import FusedTaskAligned


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """Of aligned boxes, for code whose own function has another name."""
    low = torch.maximum(first[..., :2], second[..., :2])
    common = torch.cat([low, torch.minimum(first[..., 2:], second[..., 2:])], -1)
    own, other, both = ((x[..., 2:] - x[..., :2]).relu().prod(-1) for x in (first, second, common))
    return both / (own + other - both + 1e-9)


class YoloNasAssigner(TaskAligned):
    table, need, attributes = "super_gradients:assigner", memory.YOLO_NAS, "topk alpha beta eps"

    def probes(self) -> Iterator[tuple[Given]]:
        given = self.padded_probe(scenes.CLASSES)
        yield (given.but(levels=scenes.LEVELS, background=scenes.CLASSES),)

    def ours(self, given: Given) -> Any:
        scores, predicted, points = given.scores, given.predicted, given.points
        labels, boxes, mask = given.labels, given.boxes, given.mask
        require_float32(boxes=boxes, predictions=predicted)
        assigner, classes = self.owner, scores.shape[2]
        if given.background != classes or labels.dtype != torch.int64:
            raise Mismatch("the background is not the last class, or the labels are not int64")
        is_real = torch.ones_like(boxes[..., 0]).bool() if mask is None else mask[..., 0].bool()
        pairs = task_aligned.Pairs.overlapping(boxes, is_real, points, predicted)
        iou_of = self.method.__globals__.get("batch_iou_similarity", _iou)

        def overlaps(row: Tensor, cell: Tensor) -> tuple[Tensor]:
            own = boxes.flatten(0, 1).index_select(0, row), every.index_select(0, cell)
            return (iou_of(*(x[:, None] for x in own)).view(-1),)

        every, size = predicted.flatten(0, 1), lists.piece_size(boxes, self.scratch, 200)
        (iou,) = lists.in_pieces(overlaps, size, pairs.row, pairs.cell)
        metric = pairs.power(pairs.scores(scores, labels), assigner.alpha)
        metric = metric * pairs.power(iou, assigner.beta)
        require_float32(metrics=metric)
        rules = task_aligned.Rules(
            assigner.topk,
            scale=lambda metric, best, best_iou: metric / (best + assigner.eps) * best_iou,
            least_metric=MARGIN if mask is None else None,
        )
        is_odd = lists.spoils_other_pairs(boxes, predicted, scores) | (labels < 0).any()
        found = task_aligned.assign(pairs, iou, metric, rules, is_odd, self.scratch)
        own = found.of_boxes(labels[..., 0])
        assigned = own.masked_fill(~found.is_foreground, classes)
        return assigned, found.of_boxes(boxes), found.scores(own, classes)


class FusedYoloNas(FusedTaskAligned, YoloNasAssigner):
    behind = YoloNasAssigner

    def suits(self, given: Given) -> bool:
        is_last = given.background == given.scores.shape[2]
        return bool(is_last and given.labels.dtype == torch.int64 and given.boxes.shape[2] == 4)

    def ours(self, given: Given) -> Any:
        rules = self.rules(
            compares_all_pairs=True,
            least_metric=MARGIN if given.mask is None else None,
            divides_first=True,
            background=given.background,
        )
        found = self.launch(self.batch(given), rules)
        return found.labels, found.corners, found.weights

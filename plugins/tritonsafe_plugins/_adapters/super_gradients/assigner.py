"""`TaskAlignedAssigner`, which YOLO-NAS and PP-YOLOE train with."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_plugins._families import lists
from tritonsafe_plugins._families import scenes as probes
from tritonsafe_plugins._families import stock_memory as _stock_memory
from tritonsafe_plugins._families.assigner import Assigner, class_of, require_float32
from tritonsafe_plugins._families.task_aligned import algorithm as task_aligned

_KNOWN = {  # 3.0.8 to 3.7.1
    "forward": "376197940e 0b59f990e0",
    "batch_iou_similarity": "64c0df4400",
    "check_points_inside_bboxes": "88658f8abf",
    "gather_topk_anchors": "bdfa2aebef",
    "compute_max_iou_anchor": "f6e5f149f7",
}

PARAMETERS = (
    "self pred_scores pred_bboxes anchor_points num_anchors_list gt_labels gt_bboxes pad_gt_mask "
    "bg_index gt_scores"
)


def assign(stock: Any, assigner: Any, *args: Any) -> Any:
    scores, predicted, points, levels, labels, boxes, mask, background, box_scores = args
    if box_scores is not None or boxes.dim() != 3:
        return stock(assigner, *args)
    count_boxes(boxes.shape[1])
    arguments = scores, predicted, points, labels, boxes, mask, levels, background
    return _TaskAligned(stock, assigner)(*arguments, as_called=partial(stock, assigner, *args))


def example(stock: Any) -> Assigner:
    return _TaskAligned(stock, class_of(stock)())


class _TaskAligned(Assigner):
    """The arguments are scores, predictions, points, labels, boxes, mask, levels and background."""

    known = _KNOWN
    bytes_per_pair = _stock_memory.YOLO_NAS.per_pair

    def __init__(self, method: Any, assigner: Any) -> None:
        self.method, self.assigner = method, assigner

    def code(self) -> dict[str, Any]:
        return {"forward": self.method}

    def settings(self) -> Any:
        return self.assigner.topk, self.assigner.alpha, self.assigner.beta, self.assigner.eps

    def shape(self, *args: Any) -> tuple[int, ...]:
        return (*args[4].shape[:2], len(args[2]))

    def probes(self) -> Iterator[tuple[Any, ...]]:
        yield *probes.padded_batch(probes.CLASSES, self.probe_device), probes.LEVELS, probes.CLASSES

    def stock(self, *args: Any) -> Any:
        scores, predicted, points, labels, boxes, mask, levels, background = args
        return self.method(
            self.assigner, scores, predicted, points, levels, labels, boxes, mask, background
        )

    def in_pieces(self, stock: Any, scratch: int, *args: Any) -> Any:
        scores, predicted, points, labels, boxes, mask, *rest = args
        if mask is None:
            raise Mismatch("it is one image already")

        def part(images: slice, some: slice) -> Any:
            truth = (x[images, some] for x in (labels, boxes, mask))
            return stock(scores[images], predicted[images], points, *truth, *rest)

        return task_aligned.image_by_image(part, mask[..., 0].bool())

    def ours(self, *args: Any) -> Any:
        scores, predicted, points, labels, boxes, mask, _, background = args
        require_float32(boxes=boxes, predictions=predicted)
        assigner, classes = self.assigner, scores.shape[2]
        if background != classes or labels.dtype != torch.int64:
            raise Mismatch("the background is not the last class, or the labels are not int64")
        is_real = torch.ones_like(boxes[..., 0]).bool() if mask is None else mask[..., 0].bool()
        pairs = task_aligned.Pairs.overlapping(boxes, is_real, points, predicted)
        iou_of = self.method.__globals__["batch_iou_similarity"]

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
            least_metric=task_aligned.MARGIN if mask is None else None,
        )
        is_odd = lists.spoils_other_pairs(boxes, predicted, scores) | (labels < 0).any()
        found = task_aligned.assign(pairs, iou, metric, rules, is_odd, self.scratch)
        own = found.of_boxes(labels[..., 0])
        assigned = own.masked_fill(~found.is_foreground, background)
        return assigned, found.of_boxes(boxes), found.scores(own, classes)

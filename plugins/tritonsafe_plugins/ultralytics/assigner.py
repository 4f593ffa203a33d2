"""`TaskAlignedAssigner`. Overlaps come from the installed code, a fork's too."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe._patches.rescue import has_room
from tritonsafe.plugin import Mismatch, count_boxes, report_repair
from tritonsafe_kernels.errors import is_out_of_memory
from tritonsafe_plugins.common import lists
from tritonsafe_plugins.common.adapter import RuleSet, known
from tritonsafe_plugins.common.arguments import Given, class_of
from tritonsafe_plugins.common.assigner import require_float32
from tritonsafe_plugins.common.task_aligned import algorithm, memory
from tritonsafe_plugins.common.task_aligned.algorithm import Pairs
from tritonsafe_plugins.common.task_aligned.assigner import TaskAligned
from tritonsafe_plugins.ultralytics import candidates, overlaps, probing


def count_if_empty(stock: Any, assigner: Any, *args: Any, **extra: Any) -> Any:
    """A batch with no boxes never reaches `_forward`."""
    if len(args) == 6 and getattr(args[4], "shape", ())[1:2] == (0,):
        count_boxes(0)
    return stock(assigner, *args, **extra)


@contextlib.contextmanager
def _sized(assigner: Any, images: int, boxes: int) -> Iterator[None]:
    """Stock reads the batch's size from the assigner, and a copy would lose a fork's state."""
    before = {name: getattr(assigner, name, None) for name in ("bs", "n_max_boxes")}
    vars(assigner).update(bs=images, n_max_boxes=boxes)
    try:
        yield
    finally:
        vars(assigner).update(before)


class YoloAssigner(TaskAligned):
    table = "ultralytics:assigner"
    helpers = (
        "get_pos_mask select_candidates_in_gts get_box_metrics select_topk_candidates "
        "select_highest_overlaps get_targets"
    )
    attributes = "topk topk2 num_classes alpha beta eps stride stride_val level_range"
    unread = "xywh2xyxy xywhr2xyxyxyxy xyxy2xywh autocast crop_mask"
    borrowed = "iou_calculation pair_overlaps bbox_iou"

    @classmethod
    def example(cls, row: str, stock: Any) -> list[YoloAssigner]:
        """One for the class, and one for each subclass in its module."""
        kind = class_of(stock)
        classes = (x for x in stock.__globals__.values() if isinstance(x, type))
        owners: list[Any] = [object.__new__(x) for x in classes if issubclass(x, kind)]
        for owner in owners:
            vars(owner).update(vars(kind()))
        return [cls(stock, owner, row) for owner in owners]

    @property
    def known(self) -> Any:  # type: ignore[override]
        """Where all pairs are compared, ours relies on an IoU of 0 for boxes that are apart."""
        is_strict = "compares_all_pairs" in self.listed_traits
        return known(self.table, self.unread) if is_strict else super().known

    def stock_bytes(self, given: Given) -> float:
        traits = self.listed_traits
        if "compares_all_pairs" in traits:
            self.need = memory.YOLO_ALL_PAIRS
        elif given.boxes.shape[-1] == 5:
            self.need = memory.YOLO_ROTATED
        else:  # the segment assigner, which is passed the scores, has a matrix of its own
            is_lean = "lists_pairs" in traits and "passes_scores" not in traits
            self.need = memory.YOLO if is_lean else memory.YOLO_DENSE
        return super().stock_bytes(given)

    def is_exact(self, given: Given) -> bool:
        """With `min_memory`, 8.0.31 to 8.0.51 round each image on its own."""
        return not 0 < getattr(self.owner, "roll_out_thr", 0) < given.boxes.shape[1]

    def rule_sets(self) -> Iterator[RuleSet]:
        return probing.rule_sets(self)

    def probes(self) -> Iterator[tuple[Given]]:
        yield (probing.probe(self, "rotated" in self.traits, set()),)

    def stock(self, given: Given) -> Any:
        with _sized(given.owner, *given.boxes.shape[:2]):
            return super().stock(given)

    @torch.no_grad()
    def ours(self, given: Given) -> Any:
        require_float32(boxes=given.boxes, predictions=given.predicted)
        assigner, traits = given.owner, self.traits
        if given.boxes.shape[-1] != (5 if "rotated" in traits else 4):
            raise Mismatch("the boxes have another format than the probes'")
        if given.extra and "calls_pair_overlaps" not in traits:
            raise Mismatch("it is given an argument that the plugin does not take")
        if "compares_all_pairs" in traits:
            is_real = given.mask[..., 0].bool()
            pairs = Pairs.overlapping(given.boxes, is_real, given.points, given.predicted)
        else:
            inside = candidates.inside(given, traits, self.method.__globals__)
            pairs = Pairs(*inside, self.shape(given))
        iou, scores = self._overlaps(given, pairs), pairs.scores(given.scores, given.labels)
        power = Tensor.pow if "lists_pairs" in traits else pairs.power
        metric = power(scores, assigner.alpha) * power(iou, assigner.beta)
        require_float32(overlaps=iou, metrics=metric)
        is_odd = (torch.minimum(iou, metric) < 0).any()
        if "compares_all_pairs" in traits:
            is_odd |= lists.spoils_other_pairs(given.boxes, given.predicted, given.scores)

        second_k = getattr(assigner, "topk2", assigner.topk)
        rules = algorithm.Rules(
            assigner.topk,
            scale=lambda metric, best, best_iou: metric * best_iou / (best + assigner.eps),
            second_k=None if second_k == assigner.topk else second_k,
        )
        found = algorithm.assign(pairs, iou, metric, rules, is_odd, self.scratch)
        labels = found.of_boxes(given.labels[..., 0].long().clamp(min=0))
        scores = found.scores(labels, assigner.num_classes)
        return labels, found.of_boxes(given.boxes), scores, found.is_foreground, found.box

    def _overlaps(self, given: Given, pairs: Pairs) -> Any:
        """In one call, as stock does it, unless that does not fit."""
        if has_room(overlaps.stock_bytes(given, pairs), given.boxes.device):
            try:
                return self._iou(given, pairs.image, pairs.box, pairs.anchor)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        detail = f"the overlaps of {len(pairs.row):,} pairs were computed in pieces"
        report_repair(self.op, detail, boxes=pairs.shape[1])
        return overlaps.in_pieces(self._iou, given, pairs, self.scratch, self.is_repeatable())

    def _iou(self, given: Given, image: Tensor, box: Tensor, anchor: Tensor) -> Any:
        assigner, traits = given.owner, self.traits
        with _sized(assigner, *given.boxes.shape[:2]):
            if "calls_pair_overlaps" in traits:
                scores = {"scores": given.scores, "labels": given.labels}
                extra = {**given.extra, **scores} if "passes_scores" in traits else given.extra
                at = image, box, anchor
                return assigner.pair_overlaps(at, given.boxes, given.predicted, **extra)
            boxes, predicted = given.boxes[image, box], given.predicted[image, anchor]
            if "calls_iou_calculation" in traits:
                return assigner.iou_calculation(boxes, predicted)
            if not hasattr(assigner, "get_box_metrics"):  # it has been renamed
                scope = self.method.__globals__
                if "rotated" in traits:
                    return scope["probiou"](boxes, predicted).view(-1).clamp(min=0)
                return scope["bbox_iou"](boxes, predicted, False, CIoU=True).view(-1).clamp(min=0)
            # Before 8.0.235 the IoU has no method of its own, so each pair is given as an image.
            vars(assigner).update(bs=len(boxes), n_max_boxes=1, roll_out=False)
            ones = boxes.new_ones((len(boxes), 1, 1))
            mask = () if "compares_all_pairs" in traits else (ones,)
            _, iou = assigner.get_box_metrics(
                ones, predicted[:, None], ones * 0, boxes[:, None], *mask
            )
            return iou.view(-1)

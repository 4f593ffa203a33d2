"""`TaskAlignedAssigner`. Overlaps come from the installed code, a fork's too."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from tritonsafe._dispatch import random_state
from tritonsafe.plugin import Mismatch, count_boxes, report_repair
from tritonsafe_kernels.errors import ignoring, is_out_of_memory
from tritonsafe_plugins._adapters.ultralytics import candidates, run
from tritonsafe_plugins._families import lists, scenes
from tritonsafe_plugins._families.adapter import RuleSet, known
from tritonsafe_plugins._families.arguments import Given, class_of
from tritonsafe_plugins._families.assigner import require_float32
from tritonsafe_plugins._families.task_aligned import algorithm, memory
from tritonsafe_plugins._families.task_aligned.algorithm import Pairs
from tritonsafe_plugins._families.task_aligned.assigner import TaskAligned, part

#: What the stock IoU functions need for each pair.
_IOU_BYTES = 200

#: The functions that decide how overlaps are measured, each with its traits.
_DECIDERS = {
    "get_pos_mask": ["compares_all_pairs"],
    "get_box_metrics": [
        "compares_all_pairs",
        "lists_pairs",
        "calls_pair_overlaps",
        "calls_iou_calculation",
    ],
    "subclass.get_box_metrics": ["passes_scores"],
}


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


def _stand_in(assigner: Any, strides: Tensor, calls: set[str]) -> Any:
    """A copy whose IoUs are the probes' own, since a fork's may keep a running mean.

    The traits that its calls of them show are put in `calls`.
    """

    def similarity(
        boxes: Tensor, predicted: Tensor, trait: str = "calls_iou_calculation"
    ) -> Tensor:
        calls.add(trait)  # sixteenths have exact powers
        return (16 - (boxes - predicted).abs().sum(-1) / 6).floor().clamp(min=0) / 16

    def of_pairs(at: Any, boxes: Tensor, predicted: Tensor, **extra: Any) -> Tensor:
        calls.update(["passes_scores"] * ("scores" in extra))
        return similarity(boxes[at[0], at[1]], predicted[at[0], at[2]], "calls_pair_overlaps")

    twin = copy.copy(assigner)
    vars(twin).update(iou_calculation=similarity, pair_overlaps=of_pairs, anc_strides=strides)
    return twin


class _Exponent(float):
    """Keeps the tensor that is raised to it."""

    base: Any = None

    def __torch_function__(self, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        self.base = args[0].clone()
        return function(args[0], float(self))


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
        kinds = [
            x for x in stock.__globals__.values() if isinstance(x, type) and issubclass(x, kind)
        ]
        owners: list[Any] = list(map(object.__new__, kinds))
        for owner in owners:
            vars(owner).update(vars(kind()))
        return [cls(stock, owner, row) for owner in owners]

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        run.check_data_set(self.owner, self.method.__globals__["__name__"])
        return super().run(given, as_called)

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
        """How the overlaps are measured is watched. The rules for small boxes are tried in turn."""
        select, own = "select_candidates_in_gts", "subclass.select_candidates_in_gts"
        for is_rotated in (False, True):
            if not (seen := self._watched(is_rotated)):
                continue
            rules = {name: " ".join(seen.intersection(x)) for name, x in _DECIDERS.items()}
            growths = ("",) if "compares_all_pairs" in seen else (*candidates.GROWTH, "")
            # Boxes that ours has grown in place reach the stock code, so the least goes first.
            for growth in growths[:: -1 if "changes_boxes" in seen else 1]:
                if is_rotated:
                    traits = [growth, "grows_in_place" * ("changes_boxes" in seen)]
                    text = " ".join(["rotated", *(f"rotated_{x}" for x in traits if x)])
                    yield {**rules, own if own in self.code() else select: text}
                else:
                    levels = "keeps_levels" * hasattr(self.owner, "level_range")
                    yield {**rules, select: growth, **({own: levels} if levels else {})}

    def _watched(self, is_rotated: bool) -> set[str]:
        """What shows in a call that predicts the first box everywhere. Nothing, if it fails."""
        seen = {"runs"}
        given = part(self._probe(is_rotated, seen), 0, slice(None))
        given.predicted = given.boxes[:, :1].expand_as(given.predicted).clone()
        given.owner.beta = beta = _Exponent(given.owner.beta)
        before = given.boxes.clone()
        with ignoring(Exception), random_state.undone(), torch.no_grad():
            self.stock(given)
            signs = {
                "lists_pairs": getattr(beta.base, "ndim", 0) == 1,
                "compares_all_pairs": getattr(beta.base, "ndim", 0) == 3 and beta.base[0, 0].all(),
                "changes_boxes": not given.boxes.equal(before),
            }
            return seen.union(name for name in signs if signs[name])
        return set()

    def _probe(self, is_rotated: bool, calls: set[str]) -> Given:
        given = self.padded_probe(self.owner.num_classes)
        if is_rotated:
            given.boxes, given.predicted = map(scenes.rotated, (given.boxes, given.predicted))
        owner = _stand_in(self.owner, given.strides, calls)
        return given.but(owner=owner, labels=given.labels.float())

    def probes(self) -> Iterator[tuple[Given]]:
        yield (self._probe("rotated" in self.traits, set()),)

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
            pairs = Pairs(
                *candidates.inside(given, traits, self.method.__globals__), self.shape(given)
            )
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
        images, count, anchors = pairs.shape
        dense = 5 * images * count * anchors * ("passes_scores" in self.traits)
        if self.fits(len(pairs.row) * _IOU_BYTES + dense, given.boxes):
            try:
                return self._iou(given, pairs.image, pairs.box, pairs.anchor)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        detail = f"the overlaps of {len(pairs.row):,} pairs were computed in pieces"
        report_repair(self.op, detail, boxes=count)
        found, step = [], max(1, self.scratch // (anchors * _IOU_BYTES))
        starts = [(image, start) for image in range(images) for start in range(0, count, step)]
        rows = [*(image * count + start for image, start in starts), images * count]
        edges = torch.searchsorted(pairs.row, pairs.row.new_tensor(rows)).tolist()
        for (image, start), first, end in zip(starts, edges, edges[1:]):
            if first < end:
                some = part(given, image, slice(start, start + step))
                box, anchor = pairs.box[first:end] - start, pairs.anchor[first:end]
                found.append(self._iou(some, box * 0, box, anchor))
        return torch.cat(found)

    def _iou(self, given: Given, image: Tensor, box: Tensor, anchor: Tensor) -> Any:
        assigner, traits = given.owner, self.traits
        with _sized(assigner, *given.boxes.shape[:2]):
            if "calls_pair_overlaps" in traits:
                more = (
                    {"scores": given.scores, "labels": given.labels}
                    if "passes_scores" in traits
                    else {}
                )
                at = image, box, anchor
                return assigner.pair_overlaps(
                    at, given.boxes, given.predicted, **given.extra, **more
                )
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
            arguments = ones, predicted[:, None], ones * 0, boxes[:, None], ones
            return assigner.get_box_metrics(*arguments[: 5 - ("compares_all_pairs" in traits)])[
                1
            ].view(-1)

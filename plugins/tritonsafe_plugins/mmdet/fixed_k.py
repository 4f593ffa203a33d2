"""`ATSSAssigner` and `TaskAlignedAssigner` (TOOD)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import tritonsafe
from tritonsafe._patches.pieces.chunking import risky_lengths, runs
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import lists
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.assigner import require_float32
from tritonsafe_plugins.common.fixed_k import algorithm, memory
from tritonsafe_plugins.common.lists import at, numbered, only
from tritonsafe_plugins.common.rounding import Matrix
from tritonsafe_plugins.common.scenes import LEVELS, Scene
from tritonsafe_plugins.mmdet.assigner import MmdetAssigner


class _FixedK(MmdetAssigner):
    need, attributes = memory.NEED, "topk alpha ignore_iof_thr"

    @staticmethod
    def usual_owner(kind: Any) -> Any:
        return kind(topk=9)

    def in_pieces(self, stock: Any, scratch: int, given: Given) -> Any:
        step = max(2, int(scratch // self.need.stock(1, len(given.priors))))

        def some(rows: slice) -> Any:
            labels = None if given.labels is None else given.labels[rows]
            return stock(given.but(boxes=given.boxes[rows], labels=labels))

        first, *others = runs(len(given.boxes), step, avoid=risky_lengths(vars(given)))
        whole = some(first)
        for rows in others:
            part = some(rows)
            part.gt_inds += rows.start
            is_better = part.max_overlaps > whole.max_overlaps
            for name in ("gt_inds", "max_overlaps", "labels", "assign_metrics"):
                if (new := getattr(part, name, None)) is not None:
                    setattr(whole, name, torch.where(is_better, new, getattr(whole, name)))
        whole.num_gts = len(given.boxes)
        return whole


class Atss(_FixedK):
    table = "mmdet:atss"

    @property
    def alpha(self) -> Any:
        return getattr(self.owner, "alpha", None)

    def probe(self, scene: Scene) -> Given:
        given = Given(
            boxes=scene.boxes, labels=scene.labels, priors=scene.squares(4), levels=LEVELS
        )
        if self.alpha is not None:
            given = given.but(predicted=scene.predicted, scores=scene.scores.logit())
        return given.but(ignored=scene.boxes[1:2] + 100)

    def ours(self, given: Given) -> Any:
        self.require_plain(given)
        given = given.but(priors=given.priors[:, :4])
        boxes, priors, is_ignored = given.boxes, given.priors, self._is_ignored(given)
        picks = algorithm.nearest(
            boxes, priors, given.levels, self.owner.topk, is_ignored, self.scratch
        )
        box = numbered(len(boxes), picks).expand_as(picks)
        overlaps = self._overlaps(given, picks.flatten(), box.flatten()).view(picks.shape)
        is_good = overlaps >= overlaps.mean(0) + overlaps.std(0)
        box, overlaps, _ = algorithm.settle(boxes, priors, only(is_good, picks).t(), overlaps.t())
        result = self.result(given, box, overlaps)
        if is_ignored is not None:
            result.gt_inds.masked_fill_(is_ignored & (result.gt_inds == 0), -1)
        return result

    def _is_ignored(self, given: Given) -> Any:
        threshold, regions = (
            self.owner.ignore_iof_thr,
            getattr(given.ignored, "tensor", given.ignored),
        )
        if not threshold > 0 or regions is None or regions.numel() == 0:
            return None
        covered = tritonsafe.match_boxes(regions[:, :4], given.priors, rules="mmdet", over="anchor")
        return covered.iou > threshold

    def _overlaps(self, given: Given, prior: Tensor, box: Tensor) -> Tensor:
        if self.alpha is None:
            return self.iou(given.priors, given.boxes, prior, box)
        if given.predicted is None or given.scores is None:
            raise Mismatch("alpha is set, and there are no predictions")
        apply = Matrix(len(given.priors), len(given.boxes)).apply
        chance = apply(torch.sigmoid, given.scores[prior, given.labels[box]], prior, box)
        iou = self.iou(given.predicted, given.boxes, prior, box)
        of_class = apply(lambda x: x ** (1 - self.alpha), chance, prior, box)
        return of_class * apply(lambda x: x**self.alpha, iou, prior, box)


class Tood(_FixedK):
    table = "mmdet:tood"

    def probe(self, scene: Scene) -> Given:
        return super().probe(scene).but(priors=scene.squares(8), alpha=1, beta=6)

    @torch.no_grad()
    def ours(self, given: Given) -> Any:
        self.require_plain(given)
        require_float32(priors=given.priors)
        if not (given.alpha >= 0 and given.beta > 0):
            raise Mismatch("alpha is negative, or beta is not positive")
        boxes, predicted, scores = given.boxes, given.predicted, given.scores
        apply = Matrix(len(given.priors), len(boxes)).apply

        def measure(box: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
            iou = self.iou(predicted, boxes, prior, box)
            of_class = apply(lambda x: x**given.alpha, scores[prior, given.labels[box]], prior, box)
            return iou, of_class * apply(lambda x: x**given.beta, iou, prior, box)

        is_odd, k = lists.spoils_other_pairs(boxes, predicted, scores), self.owner.topk
        picks, iou, metric = algorithm.best_aligned(
            boxes, predicted, measure, k, is_odd, self.scratch
        )
        box, overlaps, best = algorithm.settle(boxes, given.priors, only(metric > 0, picks), iou)
        result = self.result(given, box, overlaps)
        result.assign_metrics = at(metric.flatten(), best, 0)
        return result

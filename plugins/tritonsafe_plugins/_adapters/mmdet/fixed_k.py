"""`ATSSAssigner` and `TaskAlignedAssigner` (TOOD).

Each box picks k priors on its own, and a prior goes to the box of highest overlap that picked it.
"""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins._adapters.mmdet.assigning import UPRIGHT_IOU, Assigning, Image
from tritonsafe_plugins._families import lists
from tritonsafe_plugins._families import scenes as probes
from tritonsafe_plugins._families import stock_memory as _stock_memory
from tritonsafe_plugins._families.assigner import require_float32
from tritonsafe_plugins._families.fcos.algorithm import distances
from tritonsafe_plugins._families.lists import at, numbered, only
from tritonsafe_plugins._families.rounding import Matrix

_ATSS = {
    **UPRIGHT_IOU,
    "assign": "32e5d6e573 19885ef0f1 47dda01e45",
    "bbox_center_distance": "8e5a14bb3b",
}
_TASK_ALIGNED = {**UPRIGHT_IOU, "assign": "95a467e260 898f22d490", "INF": "e59bbea622"}

#: The overlap of a prior that has no box, and the distance of one that is ignored.
_INF = 100_000_000


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[:, :2] + boxes[:, 2:4]) / 2


class _FixedK(Assigning):
    bytes_per_pair = _stock_memory.ATSS_AND_TOOD.per_pair

    def settle(self, image: Image, picks: Tensor, overlaps: Tensor) -> tuple[Any, Tensor]:
        """From `(boxes, k)` priors, or -1: the result, and each prior's place among the picks."""
        box = numbered(len(picks), picks)[:, None].expand_as(picks).flatten()
        picks, overlaps = picks.flatten(), overlaps.flatten()
        is_inside = distances(image.boxes[box], _centres(image.priors)[picks]).amin(1) > 0.01
        best = tritonsafe.best_pairs(only(is_inside, picks), overlaps, len(image.priors))
        return self.result(image, at(box, best, -1), at(overlaps, best, -_INF)), best

    def in_pieces(self, stock: Any, scratch: int, image: Image, like: Tensor) -> Any:
        step = max(2, int(scratch // (len(image.priors) * self.bytes_per_pair)))
        whole = stock(image.part(slice(step)), like)
        for start in range(step, len(image.boxes), step):
            part = stock(image.part(slice(start, start + step)), like)
            part.gt_inds += start
            is_better = part.max_overlaps > whole.max_overlaps
            for name in ("gt_inds", "max_overlaps", "labels", "assign_metrics"):
                if (new := getattr(part, name, None)) is not None:
                    setattr(whole, name, torch.where(is_better, new, getattr(whole, name)))
        whole.num_gts = len(image.boxes)
        return whole


class Atss(_FixedK):
    known = _ATSS

    @property
    def alpha(self) -> Any:
        return getattr(self.assigner, "alpha", None)

    def probe_images(self, scene: probes.Scene) -> Iterator[Image]:
        is_v3 = "num_level_priors" in self.method.__code__.co_varnames
        options = {"num_level_priors" if is_v3 else "num_level_bboxes": probes.LEVELS}
        image = Image(scene.boxes, scene.labels, scene.squares(4), options=options)
        if self.alpha is not None:
            image = image._replace(predicted=scene.predicted, scores=scene.scores.logit())
        yield image._replace(ignored=scene.boxes[1:2] + 100)

    def ours(self, image: Image, _: Tensor) -> Any:
        self.require_plain(image)
        image = image._replace(priors=image.priors[:, :4])
        is_ignored = self._is_ignored(image)
        picks = self._nearest(image, is_ignored)
        box = numbered(len(image.boxes), picks).expand_as(picks)
        overlaps = self._overlaps(image, picks.flatten(), box.flatten()).view(picks.shape)
        is_good = overlaps >= overlaps.mean(0) + overlaps.std(0)
        result, _ = self.settle(image, only(is_good, picks).t(), overlaps.t())
        if is_ignored is not None:
            result.gt_inds.masked_fill_(is_ignored & (result.gt_inds == 0), -1)
        return result

    def _is_ignored(self, image: Image) -> Any:
        threshold, regions = (
            self.assigner.ignore_iof_thr,
            getattr(image.ignored, "tensor", image.ignored),
        )
        if not threshold > 0 or regions is None or regions.numel() == 0:
            return None
        covered = tritonsafe.match_boxes(regions[:, :4], image.priors, rules="mmdet", over="anchor")
        return covered.iou > threshold

    def _nearest(self, image: Image, is_ignored: Tensor | None) -> Tensor:
        """`(picks, boxes)`. Ties are common, and their order counts, so torch sees whole rows."""
        (levels,) = image.options.values()
        x, y = _centres(image.priors).t().contiguous()

        def nearest(centres: Tensor) -> tuple[Tensor]:
            away = (x - centres[:, :1]).square_().add_((y - centres[:, 1:]).square_()).sqrt_()
            if is_ignored is not None:
                away.masked_fill_(is_ignored, _INF)
            found, start = [], 0
            for count in levels:
                level = away[:, start : start + count]
                found.append(
                    level.topk(min(self.assigner.topk, count), largest=False).indices + start
                )
                start += count
            return (torch.cat(found, 1),)

        size = lists.piece_size(x, self.scratch, 8 * len(x))
        return lists.in_pieces(nearest, size, _centres(image.boxes.detach()))[0].t().contiguous()

    def _overlaps(self, image: Image, prior: Tensor, box: Tensor) -> Tensor:
        if self.alpha is None:
            return self.iou(image.priors, image.boxes, prior, box)
        if image.predicted is None or image.scores is None:
            raise Mismatch("alpha is set, and there are no predictions")
        apply = Matrix(len(image.priors), len(image.boxes)).apply
        chance = apply(torch.sigmoid, image.scores[prior, image.labels[box]], prior, box)
        iou = self.iou(image.predicted, image.boxes, prior, box)
        of_class = apply(lambda x: x ** (1 - self.alpha), chance, prior, box)
        return of_class * apply(lambda x: x**self.alpha, iou, prior, box)


class TaskAligned(_FixedK):
    known = _TASK_ALIGNED

    def probe_images(self, scene: probes.Scene) -> Iterator[Image]:
        yield Image(
            scene.boxes, scene.labels, scene.squares(8), scene.predicted, scene.scores, options={}
        )

    @torch.no_grad()
    def ours(self, image: Image, _: Tensor) -> Any:
        self.require_plain(image)
        require_float32(priors=image.priors)
        alpha, beta = image.options.get("alpha", 1), image.options.get("beta", 6)
        if not (alpha >= 0 and beta > 0):
            raise Mismatch("alpha is negative, or beta is not positive")
        count, apply = len(image.priors), Matrix(len(image.priors), len(image.boxes)).apply

        def measure(box: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
            iou = self.iou(image.predicted, image.boxes, prior, box)
            of_class = apply(lambda x: x**alpha, image.scores[prior, image.labels[box]], prior, box)
            return iou, of_class * apply(lambda x: x**beta, iou, prior, box)

        is_odd = lists.spoils_other_pairs(image.boxes, image.predicted, image.scores)
        size, found = lists.piece_size(image.boxes, self.scratch, 200), []
        for turn, box, prior in lists.pairs_in_turns(image.boxes, image.predicted, self.scratch):
            iou, metric = lists.in_pieces(measure, size, box, prior)
            top, picks = lists.top_of_rows(
                box - turn.start,
                prior,
                metric,
                min(self.assigner.topk, count),
                (len(turn), count),
                zeros_matter=False,
                is_odd=is_odd,
                scratch=self.scratch,
            )
            found.append((picks, at(iou, top, 0), at(metric, top, 0)))
        picks, iou, metric = map(torch.cat, zip(*found))
        result, best = self.settle(image, only(metric > 0, picks), iou)
        result.assign_metrics = at(metric.flatten(), best, 0)
        return result

"""`FCOSHead`'s targets for one image."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tritonsafe._patches.pieces.chunking import risky_lengths
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.fcos.fallback import VAST
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.assigner import Assigner, require_float32
from tritonsafe_plugins.common.dynamic_k.algorithm import is_within
from tritonsafe_plugins.common.fcos import algorithm as fcos
from tritonsafe_plugins.common.fcos import memory
from tritonsafe_plugins.common.scenes import LEVELS, Scene


class FcosTargets(Assigner):
    """It is given `boxes`, `labels`, `points`, the `ranges` of their sizes, and the `levels`."""

    table, need = "mmdet:fcos", memory.MMDET
    attributes = "num_classes center_sampling center_sample_radius strides"

    @staticmethod
    def usual_owner(kind: Any) -> Any:
        head = object.__new__(kind)
        vars(head).update(num_classes=80, center_sampling=False)
        return head

    def shape(self, given: Given) -> tuple[int, ...]:
        return len(given.boxes), len(given.points)

    def probe(self, scene: Scene) -> Given:
        has_few = self.owner.center_sampling and len(self.owner.strides) < len(LEVELS)
        ranges = scene.strides[:, None] * scene.strides.new_tensor([2, 4]) - 12
        return super().probe(scene).but(ranges=ranges, levels=[sum(LEVELS)] if has_few else LEVELS)

    def in_pieces(self, stock: Any, scratch: int, given: Given) -> Any:
        def part(some: Tensor, levels: list[int]) -> Any:
            return stock(
                given.but(points=given.points[some], ranges=given.ranges[some], levels=levels)
            )

        most = int(scratch // self.need.stock(len(given.boxes), 1))
        avoid = risky_lengths(given.boxes, given.points)
        return tuple(fcos.points_in_turns(part, given.levels, most, given.points, avoid))

    def ours(self, given: Given) -> Any:
        boxes, points, head = given.boxes, given.points, self.owner
        require_float32(boxes=boxes)
        if head.center_sampling:
            radii = (stride * head.center_sample_radius for stride in head.strides)
            reach = torch.cat([boxes.new_full((n, 1), x) for n, x in zip(given.levels, radii)])
        else:
            reach = boxes.new_full((len(points), 1), math.inf)
        if fcos.has_kernel(boxes, points, given.ranges):
            limits = torch.cat([reach, given.ranges], 1)
            box, is_background = fcos.in_one_launch(boxes, points, limits, is_mmdet=True)
        else:
            box = self._on_lists(given, reach)
            box, is_background = box.relu(), box < 0
        labels = given.labels[box].masked_fill_(is_background, head.num_classes)
        return labels, fcos.distances(boxes.index_select(0, box), points)

    def _on_lists(self, given: Given, reach: Tensor) -> Tensor:
        boxes, points = given.boxes, given.points
        areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        if not (areas < VAST).all():
            raise Mismatch(f"a box has an area of NaN, or of {VAST:,.0f} or more")
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2

        def suits(box: Tensor, point: Tensor, farthest: Tensor) -> Tensor:
            least, most = given.ranges.index_select(0, point).unbind(1)
            found: Tensor = (least <= farthest) & (farthest <= most)
            if self.owner.center_sampling:
                centre, radius = centres.index_select(0, box), reach.index_select(0, point)
                found &= is_within(points.index_select(0, point), centre - radius, centre + radius)
            return found

        return fcos.best_boxes(boxes, points, -areas, suits, self.scratch).box

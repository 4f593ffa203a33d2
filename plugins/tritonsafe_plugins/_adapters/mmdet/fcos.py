"""`FCOSHead`'s targets for one image."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch
from tritonsafe_plugins._families import lists
from tritonsafe_plugins._families.arguments import Given
from tritonsafe_plugins._families.assigner import Assigner, require_float32
from tritonsafe_plugins._families.dynamic_k.algorithm import is_within
from tritonsafe_plugins._families.fcos import algorithm as fcos
from tritonsafe_plugins._families.fcos import memory
from tritonsafe_plugins._families.scenes import LEVELS, Scene

#: The area that stock gives a box which does not suit a point.
_INF = 1e8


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
        return tuple(fcos.points_in_turns(part, given.levels, most, given.points))

    def ours(self, given: Given) -> Any:
        boxes, points = given.boxes, given.points
        require_float32(boxes=boxes)
        head, areas = self.owner, (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        if not (areas < _INF).all():
            raise Mismatch(f"a box has an area of NaN, or of {_INF:,.0f} or more")
        if head.center_sampling:
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            radii = [stride * head.center_sample_radius for stride in head.strides]
            reach = torch.cat(
                [boxes.new_full((n, 1), radius) for n, radius in zip(given.levels, radii)]
            )

        def suits(box: Tensor, point: Tensor, farthest: Tensor) -> Tensor:
            least, most = given.ranges.index_select(0, point).unbind(1)
            found: Tensor = (least <= farthest) & (farthest <= most)
            if head.center_sampling:
                centre, radius = centres.index_select(0, box), reach.index_select(0, point)
                found &= is_within(points.index_select(0, point), centre - radius, centre + radius)
            return found

        box = fcos.best_boxes(boxes, points, -areas, suits, self.scratch).box
        sides = fcos.distances(boxes.index_select(0, box.relu()), points)
        return lists.at(given.labels, box, head.num_classes), sides

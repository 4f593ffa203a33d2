"""`FCOSHead`'s targets for one image."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import Call, KnownCode, Recognizer, Traits, stock_on_piece
from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_kernels.fcos.fallback import VAST
from tritonsafe_plugins.common import fcos, memory, scenes
from tritonsafe_plugins.common.assigners import (
    distances_to_sides,
    is_within,
    require_float32,
    size_in_words,
)
from tritonsafe_plugins.common.installed import bare_instance, class_of
from tritonsafe_plugins.mmdet.assigner import instances


@dataclass(eq=False)
class FcosCall(Call):
    """Its owner is the head."""

    op = "assign"

    #: `(boxes, 4)` and `(boxes,)`.
    boxes: Tensor
    labels: Tensor
    #: `(points, 2)` each. A point takes only a box whose farthest side is within its range.
    points: Tensor
    ranges: Tensor
    #: The number of points on each level.
    levels: Sequence[int]
    options: dict[str, Any] = field(default_factory=dict)

    def stock(self) -> Any:
        truth: list[Any] = [instances(bboxes=self.boxes, labels=self.labels)]
        if self.function.__name__ == "_get_target_single":  # mmdet 2
            truth = [self.boxes, self.labels]
        grid = self.points, self.ranges, self.levels
        return self.function(self.owner, *truth, *grid, **self.options)

    def peak_bytes(self) -> float:
        return memory.MMDET_FCOS.peak(len(self.boxes), len(self.points))

    def describe(self) -> str:
        return size_in_words(len(self.boxes), len(self.points))

    def box_count(self) -> int:
        return len(self.boxes)


def read(
    function: FunctionType,
    head: Any,
    truth: Any,
    points: Tensor,
    ranges: Tensor,
    levels: Sequence[int],
    **options: Any,
) -> FcosCall:
    boxes, labels = truth.bboxes, truth.labels
    return read_mmdet_2(function, head, boxes, labels, points, ranges, levels, **options)


def read_mmdet_2(
    function: FunctionType,
    head: Any,
    boxes: Tensor,
    labels: Tensor,
    points: Tensor,
    ranges: Tensor,
    levels: Sequence[int],
    **options: Any,
) -> FcosCall:
    count_boxes(len(boxes))
    return FcosCall(function, head, boxes, labels, points, ranges, levels, options)


def examples(function: FunctionType) -> list[FcosCall]:
    head = bare_instance(class_of(function), num_classes=80, center_sampling=False)
    return [FcosCall.example(function, head)]


def assign(call: FcosCall, _: Traits) -> tuple[Tensor, Tensor]:
    """Each point's `(points,)` label, and its `(points, 4)` distances to its box's sides."""
    boxes, points, head = call.boxes, call.points, call.owner
    require_float32(boxes=boxes)
    if head.center_sampling:
        radii = (stride * head.center_sample_radius for stride in head.strides)
        reach = torch.cat([boxes.new_full((n, 1), x) for n, x in zip(call.levels, radii)])
    else:
        reach = boxes.new_full((len(points), 1), math.inf)

    if fcos.has_kernel(boxes, points, call.ranges):
        limits = torch.cat([reach, call.ranges], 1)
        box, is_background = fcos.in_one_launch(boxes, points, limits, is_mmdet=True)
    else:
        box = _match_sparse(call, reach)
        box, is_background = box.relu(), box < 0
    labels = call.labels[box].masked_fill_(is_background, head.num_classes)
    return labels, distances_to_sides(boxes.index_select(0, box), points)


def _match_sparse(call: FcosCall, reach: Tensor) -> Tensor:
    """Each point's box, or -1. It must be within its `(points, 1)` reach of the box's centre."""
    boxes, points = call.boxes, call.points
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    if not (areas < VAST).all():
        raise Mismatch(f"a box has an area of NaN, or of {VAST:,.0f} or more")
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2

    def suits(box: Tensor, point: Tensor, farthest: Tensor) -> Tensor:
        least, most = call.ranges.index_select(0, point).unbind(1)
        found: Tensor = (least <= farthest) & (farthest <= most)
        if call.owner.center_sampling:
            centre, radius = centres.index_select(0, box), reach.index_select(0, point)
            found &= is_within(points.index_select(0, point), centre - radius, centre + radius)
        return found

    return fcos.best_boxes(boxes, points, -areas, suits).box


def assign_by_points(call: FcosCall) -> tuple[Tensor, ...]:
    def of_points(some: Tensor, levels: list[int]) -> Any:
        piece = replace(call, points=call.points[some], ranges=call.ranges[some], levels=levels)
        return stock_on_piece(piece)

    return tuple(fcos.by_points(of_points, call.boxes, call.points, call.levels, memory.MMDET_FCOS))


def _probes(call: FcosCall, _: Traits, device: torch.device) -> Iterator[FcosCall]:
    head, levels = call.owner, scenes.LEVELS
    if head.center_sampling and len(head.strides) < len(levels):
        levels = [sum(levels)]
    for scene in scenes.scenes(device):
        ranges = scene.strides[:, None] * scene.strides.new_tensor([2, 4]) - 12
        yield FcosCall(call.function, head, scene.boxes, scene.labels, scene.points, ranges, levels)


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "fcos"),
    attributes=("num_classes", "center_sampling", "center_sample_radius", "strides"),
    probes=_probes,
    probes_on_gpu=True,
)

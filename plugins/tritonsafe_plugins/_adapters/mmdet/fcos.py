"""`FCOSHead`'s targets for one image."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_plugins._adapters.mmdet.assigning import Instances
from tritonsafe_plugins._families import lists
from tritonsafe_plugins._families import scenes as probes
from tritonsafe_plugins._families import stock_memory as _stock_memory
from tritonsafe_plugins._families.assigner import Assigner, require_float32
from tritonsafe_plugins._families.dynamic_k.algorithm import is_within
from tritonsafe_plugins._families.fcos import algorithm as fcos

_KNOWN = {"targets": "212f05e065 ecef1becfc", "INF": "635a4207e4"}

#: The area that stock gives a box which does not suit a point.
_INF = 1e8


def targets(stock: Any, head: Any, *args: Any, **kwargs: Any) -> Any:
    as_called = partial(stock, head, *args, **kwargs)
    truth, *rest = args
    if not isinstance(truth, Tensor):  # mmdet 3
        args = (truth.bboxes, truth.labels, *rest)
    if kwargs or len(args) != 5 or not isinstance(args[0], Tensor):
        return as_called()
    count_boxes(len(args[0]))
    return _Targets(stock, head)(*args, as_called=as_called)


def example(stock: Any) -> Assigner:
    head = SimpleNamespace(num_classes=80, center_sampling=False)
    return _Targets(stock, head)


class _Targets(Assigner):
    """The arguments are boxes, labels, points, each point's range of sizes, and the levels."""

    known = _KNOWN
    bytes_per_pair = _stock_memory.MMDET_FCOS.per_pair

    def __init__(self, method: Any, head: Any) -> None:
        self.method, self.head = method, head

    def code(self) -> dict[str, Any]:
        return {"targets": self.method}

    def settings(self) -> Any:
        head = self.head
        return head.num_classes, head.center_sampling and (head.center_sample_radius, *head.strides)

    def shape(self, boxes: Tensor, labels: Tensor, points: Tensor, *_: Any) -> tuple[int, ...]:
        return len(boxes), len(points)

    def probes(self) -> Iterator[tuple[Any, ...]]:
        levels = probes.LEVELS
        if self.head.center_sampling and len(self.head.strides) < len(levels):
            levels = [sum(levels)]
        for scene in probes.scenes(self.probe_device):
            ranges = scene.strides[:, None] * scene.strides.new_tensor([2, 4]) - 12
            yield scene.boxes, scene.labels, scene.points, ranges, levels

    def stock(self, boxes: Tensor, labels: Tensor, *rest: Any) -> Any:
        if "gt_instances" in self.method.__code__.co_varnames:
            return self.method(self.head, Instances(bboxes=boxes, labels=labels), *rest)
        return self.method(self.head, boxes, labels, *rest)

    def in_pieces(self, stock: Any, scratch: int, *args: Any) -> Any:
        boxes, labels, points, ranges, levels = args
        found = fcos.points_in_turns(
            lambda some, counts: stock(boxes, labels, points[some], ranges[some], counts),
            levels,
            int(scratch // (len(boxes) * self.bytes_per_pair)),
            points,
        )
        return tuple(found)

    def ours(
        self, boxes: Tensor, labels: Tensor, points: Tensor, ranges: Tensor, levels: Any
    ) -> Any:
        require_float32(boxes=boxes)
        head, areas = self.head, (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        if not (areas < _INF).all():
            raise Mismatch(f"a box has an area of NaN, or of {_INF:,.0f} or more")
        if head.center_sampling:
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            radii = [stride * head.center_sample_radius for stride in head.strides]
            reach = torch.cat([boxes.new_full((n, 1), radius) for n, radius in zip(levels, radii)])

        def suits(box: Tensor, point: Tensor, farthest: Tensor) -> Tensor:
            least, most = ranges.index_select(0, point).unbind(1)
            found = (least <= farthest) & (farthest <= most)
            if head.center_sampling:
                centre, radius = centres.index_select(0, box), reach.index_select(0, point)
                found &= is_within(points.index_select(0, point), centre - radius, centre + radius)
            return found

        box = fcos.best_boxes(boxes, points, -areas, suits, self.scratch).box
        sides = fcos.distances(boxes.index_select(0, box.relu()), points)
        return lists.at(labels, box, head.num_classes), sides

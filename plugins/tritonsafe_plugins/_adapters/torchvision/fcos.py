"""`FCOS.compute_loss`, which matches points to boxes and then calls the head's loss."""

from __future__ import annotations

import copy
import math
from types import SimpleNamespace
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch
from tritonsafe_plugins._families import scenes as probes
from tritonsafe_plugins._families import stock_memory as _stock_memory
from tritonsafe_plugins._families.assigner import Assigner, require_float32
from tritonsafe_plugins._families.fcos import algorithm as fcos

_KNOWN = {"compute_loss": "c3d928a217"}  # 0.13 to 0.29


def compute_loss(
    stock: Any, model: Any, targets: Any, outputs: Any, anchors: Any, levels: Any
) -> Any:
    call = _Call(model, targets, outputs, anchors, levels)
    matching = _Matching(stock.__func__, model)
    if not matching.is_known():
        return _Matching(stock, model)(call, *anchors[:1])
    # Known code ends with the head's loss. That is kept out of a trial, which would run it twice.
    bare = _Call(_without_loss(model), targets, outputs, anchors, levels)
    return call.loss(matching(bare, *anchors[:1]))


def example(stock: Any) -> Assigner:
    return _Matching(stock, SimpleNamespace(center_sampling_radius=1.5))


class _Call(SimpleNamespace):
    def __init__(self, model: Any, targets: Any, outputs: Any, anchors: Any, levels: Any) -> None:
        super().__init__(
            model=model, targets=targets, outputs=outputs, anchors=anchors, levels=levels
        )

    def loss(self, matches: list[Tensor]) -> Any:
        return self.model.head.compute_loss(self.targets, self.outputs, self.anchors, matches)


def _without_loss(model: Any) -> Any:
    """A model whose `compute_loss` returns the matches."""
    bare = copy.copy(model)
    vars(bare)["head"] = SimpleNamespace(
        compute_loss=lambda targets, outputs, anchors, found: found
    )
    return bare


class _Matching(Assigner):
    """The arguments are a `_Call`, and a tensor on its device."""

    known = _KNOWN
    bytes_per_pair = _stock_memory.TORCHVISION_FCOS.per_pair

    def __init__(self, method: Any, model: Any) -> None:
        self.method, self.model = method, model

    def code(self) -> dict[str, Any]:
        return {"compute_loss": self.method}

    def settings(self) -> Any:
        return self.model.center_sampling_radius

    def shape(self, call: _Call, *_: Tensor) -> tuple[int, ...]:
        """Of the most crowded image, since stock takes one at a time."""
        sizes = ((len(x["boxes"]), len(anchors)) for x, anchors in zip(call.targets, call.anchors))
        return max(sizes, default=(0, 0))

    def probes(self) -> Iterator[tuple[_Call, Tensor]]:
        scenes = list(probes.scenes(self.probe_device))
        targets = [{"boxes": scene.boxes} for scene in scenes] + [{"boxes": scenes[0].boxes[:0]}]
        anchors = [scenes[0].squares(size) for size in (1, 1, 0.5, 1)]
        yield _Call(_without_loss(self.model), targets, {}, anchors, probes.LEVELS), anchors[0]

    def stock(self, call: _Call, *_: Tensor) -> Any:
        return self.method(call.model, call.targets, call.outputs, call.anchors, call.levels)

    def in_pieces(self, stock: Any, scratch: int, call: _Call, like: Tensor) -> Any:
        def match(target: Any, anchors: Tensor) -> Tensor:
            def part(some: Tensor, levels: list[int]) -> Any:
                model = _without_loss(call.model)
                return stock(_Call(model, [target], {}, [anchors[some]], levels), like)

            most = int(scratch // (max(1, len(target["boxes"])) * self.bytes_per_pair))
            return fcos.points_in_turns(part, call.levels, most, like)[0]

        return call.loss([*map(match, call.targets, call.anchors)])

    def ours(self, call: _Call, _: Tensor) -> Any:
        every = [target["boxes"] for target in call.targets]
        if not torch.cat([boxes.flatten() for boxes in every]).abs().lt(1e15).all():
            raise Mismatch("a box is not finite, or is too large")
        return call.loss([self._match(*pair, call.levels) for pair in zip(every, call.anchors)])

    @torch.no_grad()
    def _match(self, boxes: Tensor, anchors: Tensor, levels: list[int]) -> Tensor:
        if boxes.numel() == 0:
            return anchors.new_full((len(anchors),), -1, dtype=torch.int64)
        require_float32(boxes=boxes)
        centres, points = ((x[:, :2] + x[:, 2:]) / 2 for x in (boxes, anchors))
        sizes = anchors[:, 2] - anchors[:, 0]
        limits = torch.stack([sizes * self.model.center_sampling_radius, sizes * 4, sizes * 8], 1)
        limits[: levels[0], 1], limits[-levels[-1] :, 2] = 0, math.inf

        def suits(box: Tensor, point: Tensor, farthest: Tensor) -> Tensor:
            radius, least, most = limits.index_select(0, point).unbind(1)
            x, y = (points.index_select(0, point) - centres.index_select(0, box)).abs().unbind(1)
            return (x < radius) & (y < radius) & (least < farthest) & (farthest < most)

        merit = 1e8 - (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])  # near areas tie
        best = fcos.best_boxes(boxes, points, merit, suits, self.scratch)
        return best.box.masked_fill(best.value < 1e-5, -1)

"""`FCOS.compute_loss`, which matches points to boxes and then calls the head's loss."""

from __future__ import annotations

import copy
import math
from types import SimpleNamespace
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from tritonsafe._patches.pieces.chunking import risky_lengths
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.claims.fallback import LARGEST
from tritonsafe_kernels.fcos.fallback import VAST
from tritonsafe_plugins.common import scenes
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.assigner import Assigner, require_float32
from tritonsafe_plugins.common.fcos import algorithm as fcos
from tritonsafe_plugins.common.fcos import memory


def _loss(given: Given, matches: list[Tensor]) -> Any:
    return given.owner.head.compute_loss(given.targets, given.outputs, given.anchors, matches)


def _without_loss(model: Any) -> Any:
    """A model whose `compute_loss` returns the matches."""
    bare = copy.copy(model)
    vars(bare)["head"] = SimpleNamespace(compute_loss=lambda *arguments: arguments[-1])
    return bare


class FcosLoss(Assigner):
    table, need, attributes = "torchvision:fcos", memory.TORCHVISION, "center_sampling_radius"

    @staticmethod
    def usual_owner(kind: Any) -> Any:
        return SimpleNamespace(center_sampling_radius=1.5)

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        if not self.is_known():
            return self(given, as_called=as_called)
        # Known code ends with the head's loss, which a trial must not run twice.
        self.method = self.method.__func__
        return _loss(given, self(given.but(owner=_without_loss(self.owner))))

    def shape(self, given: Given) -> tuple[int, ...]:
        """Of the most crowded image, since stock takes one at a time."""
        sizes = zip((len(x["boxes"]) for x in given.targets), map(len, given.anchors))
        return max(sizes, default=(0, 0))

    def probes(self) -> Iterator[tuple[Given]]:
        every = list(scenes.scenes(self.probe_device))
        targets = [{"boxes": scene.boxes} for scene in every] + [{"boxes": every[0].boxes[:0]}]
        anchors = [every[0].squares(size) for size in (1, 1, 0.5, 1)]
        given = Given(targets=targets, outputs={}, anchors=anchors, levels=scenes.LEVELS)
        yield (given.but(owner=_without_loss(self.owner)),)

    def in_pieces(self, stock: Any, scratch: int, given: Given) -> Any:
        def match(target: Any, anchors: Tensor) -> Tensor:
            def part(some: Tensor, levels: list[int]) -> Any:
                one = Given(targets=[target], outputs={}, anchors=[anchors[some]], levels=levels)
                return stock(one.but(owner=_without_loss(self.owner)))

            most = int(scratch // self.need.stock(max(1, len(target["boxes"])), 1))
            avoid = risky_lengths(target["boxes"], anchors)
            return fcos.points_in_turns(part, given.levels, most, anchors, avoid)[0]

        return _loss(given, [*map(match, given.targets, given.anchors)])

    def ours(self, given: Given) -> Any:
        every = [target["boxes"] for target in given.targets]
        is_fused = fcos.has_kernel(*every, *given.anchors)
        if not (is_fused or torch.cat([x.flatten() for x in every]).abs().lt(LARGEST).all()):
            raise Mismatch("a box is not finite, or is too large")
        return _loss(
            given,
            [self._match(*pair, given.levels, is_fused) for pair in zip(every, given.anchors)],
        )

    @torch.no_grad()
    def _match(self, boxes: Tensor, anchors: Tensor, levels: list[int], is_fused: bool) -> Any:
        if boxes.numel() == 0:
            return anchors.new_full((len(anchors),), -1, dtype=torch.int64)
        require_float32(boxes=boxes)
        points, sizes = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2] - anchors[:, 0]
        limits = torch.stack([sizes * self.owner.center_sampling_radius, sizes * 4, sizes * 8], 1)
        limits[: levels[0], 1], limits[-levels[-1] :, 2] = 0, math.inf
        if is_fused:
            box, is_background = fcos.in_one_launch(boxes, points, limits, is_mmdet=False)
            return box.masked_fill_(is_background, -1)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2

        def suits(box: Tensor, point: Tensor, farthest: Tensor) -> Tensor:
            radius, least, most = limits.index_select(0, point).unbind(1)
            x, y = (points.index_select(0, point) - centres.index_select(0, box)).abs().unbind(1)
            return (x < radius) & (y < radius) & (least < farthest) & (farthest < most)

        merit = VAST - (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])  # near areas tie
        best = fcos.best_boxes(boxes, points, merit, suits, self.scratch)
        return best.box.masked_fill(best.value < 1e-5, -1)

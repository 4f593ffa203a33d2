"""`FCOS.compute_loss`, which matches points to boxes and then calls the head's loss."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from types import FunctionType, SimpleNamespace
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import Call, KnownCode, Recognizer, Runner, Traits, stock_on_piece
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.claims.fallback import LARGEST
from tritonsafe_kernels.fcos.fallback import VAST
from tritonsafe_plugins.common import fcos, memory, scenes
from tritonsafe_plugins.common.assigners import require_float32, size_in_words


@dataclass(eq=False)
class FcosCall(Call):
    """Its owner is the model."""

    op = "assign"

    #: For each image: its `(anchors, 4)` corners, and a dict that has its `(boxes, 4)`.
    anchors: Sequence[Tensor]
    targets: Sequence[dict[str, Tensor]]
    #: The head's, which only its loss reads.
    outputs: dict[str, Tensor]
    #: The number of anchors on each level.
    levels: Sequence[int]

    @property
    def shape(self) -> tuple[int, int]:
        """The boxes and anchors of the most crowded image, since stock takes one at a time."""
        sizes = zip((len(x["boxes"]) for x in self.targets), map(len, self.anchors))
        return max(sizes, default=(0, 0))

    def stock(self) -> Any:
        return self.function(self.owner, self.targets, self.outputs, self.anchors, self.levels)

    def peak_bytes(self) -> float:
        return memory.TORCHVISION_FCOS.peak(*self.shape)

    def describe(self) -> str:
        return size_in_words(*self.shape)

    def box_count(self) -> int:
        return self.shape[0]

    def loss(self, matches: list[Tensor]) -> Any:
        return self.owner.head.compute_loss(self.targets, self.outputs, self.anchors, matches)

    def without_loss(self) -> FcosCall:
        """The same call, of a model whose `compute_loss` returns the matches."""
        model = copy.copy(self.owner)
        vars(model)["head"] = SimpleNamespace(compute_loss=lambda *arguments: arguments[-1])
        return replace(self, owner=model)


def read(
    function: FunctionType,
    model: Any,
    targets: Sequence[dict[str, Tensor]],
    outputs: dict[str, Tensor],
    anchors: Sequence[Tensor],
    levels: Sequence[int],
) -> FcosCall:
    return FcosCall(function, model, anchors, targets, outputs, levels)


def examples(function: FunctionType) -> list[FcosCall]:
    return [FcosCall.example(function, SimpleNamespace(center_sampling_radius=1.5))]


def run(runner: Runner[FcosCall], call: FcosCall, stock: Callable[[], Any]) -> Any:
    """Known code ends with the head's loss, which a trial must not run twice."""
    if RECOGNIZER.is_known(call):
        return call.loss(runner.run(call.without_loss()))
    return runner.run(call, stock)


def compute_loss(call: FcosCall, _: Traits) -> Any:
    every = [target["boxes"] for target in call.targets]
    has_kernel = fcos.has_kernel(*every, *call.anchors)
    if not (has_kernel or torch.cat([x.flatten() for x in every]).abs().lt(LARGEST).all()):
        raise Mismatch("a box is not finite, or is too large")
    images = zip(every, call.anchors)
    return call.loss([_match(call, boxes, anchors, has_kernel) for boxes, anchors in images])


@torch.no_grad()
def _match(call: FcosCall, boxes: Tensor, anchors: Tensor, has_kernel: bool) -> Tensor:
    """`(anchors,)`: each one's box, or -1."""
    levels = call.levels
    if boxes.numel() == 0:
        return anchors.new_full((len(anchors),), -1, dtype=torch.int64)
    require_float32(boxes=boxes)
    points, sizes = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2] - anchors[:, 0]
    limits = torch.stack([sizes * call.owner.center_sampling_radius, sizes * 4, sizes * 8], 1)
    limits[: levels[0], 1], limits[-levels[-1] :, 2] = 0, math.inf
    if has_kernel:
        box, is_background = fcos.in_one_launch(boxes, points, limits, is_mmdet=False)
        return box.masked_fill_(is_background, -1)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2

    def suits(box: Tensor, point: Tensor, farthest: Tensor) -> Tensor:
        radius, least, most = limits.index_select(0, point).unbind(1)
        x, y = (points.index_select(0, point) - centres.index_select(0, box)).abs().unbind(1)
        return (x < radius) & (y < radius) & (least < farthest) & (farthest < most)

    merit = VAST - (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])  # near areas tie
    best = fcos.best_boxes(boxes, points, merit, suits)
    return best.box.masked_fill(best.value < 1e-5, -1)


def compute_loss_by_points(call: FcosCall) -> Any:
    only_matching = call.without_loss()

    def match(target: dict[str, Tensor], anchors: Tensor) -> Tensor:
        def of_points(some: Tensor, levels: list[int]) -> Any:
            return stock_on_piece(
                replace(
                    only_matching,
                    anchors=[anchors[some]],
                    targets=[target],
                    outputs={},
                    levels=levels,
                )
            )

        model = memory.TORCHVISION_FCOS
        return fcos.by_points(of_points, target["boxes"], anchors, call.levels, model)[0]

    return call.loss(list(map(match, call.targets, call.anchors)))


def _probes(call: FcosCall, _: Traits, device: torch.device) -> list[FcosCall]:
    every = list(scenes.scenes(device))
    targets = [{"boxes": scene.boxes} for scene in every] + [{"boxes": every[0].boxes[:0]}]
    anchors = [every[0].squares(size) for size in (1, 1, 0.5, 1)]
    small = FcosCall(call.function, call.owner, anchors, targets, {}, scenes.LEVELS)
    return [small.without_loss()]


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "fcos"),
    attributes=("center_sampling_radius",),
    probes=_probes,
    probes_on_gpu=True,
)

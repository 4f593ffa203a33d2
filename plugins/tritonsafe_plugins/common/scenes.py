"""Small scenes on which assigners that differ give different results."""

from __future__ import annotations

import copy
from typing import Any, Iterator, NamedTuple, Union

import torch
from torch import Tensor

Device = Union[torch.device, str]

SIDE, STRIDES, CLASSES = 256, (8, 16, 32), 3

#: The anchors of each level. Their total fills whole vectors, so pieces round as the whole does.
LEVELS = [(SIDE // stride) ** 2 for stride in STRIDES]


class Scene(NamedTuple):
    """One image."""

    #: `(boxes, 4)` corners, and their `(boxes,)` classes.
    boxes: Tensor
    labels: Tensor
    #: `(anchors, 2)` and `(anchors,)`.
    points: Tensor
    strides: Tensor
    #: `(anchors, 4)` corners.
    predicted: Tensor
    #: `(anchors, CLASSES)` probabilities.
    scores: Tensor

    def squares(self, size: float) -> Tensor:
        """`(anchors, 4)` anchors around the points, `size` strides wide."""
        half = self.strides[:, None] * size / 2
        return torch.cat([self.points - half, self.points + half], 1)

    def priors(self) -> Tensor:
        """`(anchors, 4)`: each point, and its stride twice, as mmdet has them."""
        return torch.cat([self.points, self.strides[:, None].expand(-1, 2)], 1)


def with_few_classes(owner: Any) -> Any:
    """A copy of an assigner or a head that has the scenes' number of classes."""
    twin = copy.copy(owner)
    vars(twin)["num_classes"] = CLASSES
    return twin


def scrambled(*shape: int, seed: int) -> Tensor:
    """In [0, 1), without torch's random state."""
    count = torch.arange(seed, seed + torch.Size(shape).numel(), device="cpu")
    return ((count * count % 65521 * 40503 % 65537).float() / 65537).view(shape)


def _boxes(seed: int) -> Tensor:
    low, size = scrambled(2, 40, 2, seed=seed)
    boxes = torch.cat([low * 180, low * 180 + 2 * 50**size], 1)
    sides = torch.tensor([4, 7, 8, 12, 16, 24, 32, 64, 96, 192], device="cpu")[:, None]
    corner = scrambled(len(sides), 2, seed=seed).mul(6).floor() * 8 + sides % 8
    on_edges = torch.cat([corner + 4, corner + 4 + sides], 1)
    return torch.cat([on_edges.roll(3, 0), boxes, boxes[:3], boxes[3:9] + 2])


def grid() -> tuple[Tensor, Tensor]:
    """The `(anchors, 2)` centres of the cells of each level, and their `(anchors,)` strides."""
    axes = [(torch.arange(SIDE // s, device="cpu").float() + 0.5) * s for s in STRIDES]
    grids = [torch.stack(torch.broadcast_tensors(x, x[:, None]), -1).view(-1, 2) for x in axes]
    strides = [torch.full_like(x[:, 0], s) for x, s in zip(grids, STRIDES)]
    return torch.cat(grids), torch.cat(strides)


def scenes(device: Device) -> Iterator[Scene]:
    """A crowd with good predictions, the same in whole numbers, and a few boxes with poor ones.

    They have duplicates, boxes smaller than a cell, and edges that pass through points.
    """
    points, strides = grid()
    for seed, kind in ((1000, "crowd"), (2000, "ties"), (3000, "poor")):
        boxes = _boxes(seed)[:: 3 if kind == "poor" else 1]
        offsets = (boxes[:, :2] + boxes[:, 2:]) / 2 - points[:, None]
        noise = scrambled(len(points), 4, seed=seed + 1) - 0.5
        predicted = boxes[offsets.abs().sum(2).argmin(1)]
        predicted = predicted + noise * (predicted[:, 2:] - predicted[:, :2]).repeat(1, 2) * 0.6
        scores = scrambled(len(points), CLASSES, seed=seed + 2) * 0.98 + 0.01
        labels = scrambled(len(boxes), seed=seed + 3).mul(CLASSES).long()
        scene = Scene(boxes, labels, points, strides, predicted, scores)
        if kind == "ties":
            whole = {"boxes": (boxes / 2).round() * 2, "predicted": scene.squares(4)}
            scene = scene._replace(**whole, scores=(scores.round() * 0.5 + 0.25).square())
        elif kind == "poor":
            scene = scene._replace(predicted=scene.squares(1.5) + noise * strides[:, None])
        yield Scene._make(x.to(device) for x in scene)


def with_an_empty_image(device: Device) -> list[Scene]:
    every = list(scenes(device))
    return [*every, every[1]._replace(boxes=every[1].boxes[:0], labels=every[1].labels[:0])]


def rotated(corners: Tensor) -> Tensor:
    """From `(..., 4)` corners to a centre, a size and an angle. About half the angles are 0."""
    low, high = corners.split(2, -1)
    angle = (low[..., :1] % 16 - 8).clamp(min=0) / 6
    return torch.cat([(low + high) / 2, high - low, angle], -1)

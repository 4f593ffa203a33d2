"""Inputs shaped like a one-stage detector's: square images, and a prediction for each cell."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from tritonsafe_bench.cases.inputs import generator
from tritonsafe_bench.contest import MIXED, under_autocast

#: Sixteen mosaics. The crowded batches have another count in the last one's place.
MOSAIC = [0, 90, 12, 33, 47, 21, 64, 8, 29, 55, 38, 17, 72, 26, 41, 5]


class Scene(NamedTuple):
    boxes: Tensor
    labels: Tensor
    points: Tensor
    strides: Tensor
    levels: list[int]
    predicted: Tensor
    logits: Tensor

    def squares(self, size: float) -> Tensor:
        half = self.strides[:, None] * size / 2
        return torch.cat([self.points - half, self.points + half], 1)


class Images(NamedTuple):
    """What to make. Sides are 6 to 200 px, evenly spread on a logarithmic scale."""

    counts: Sequence[int]
    side: int = 640
    classes: int = 80
    #: A trained model predicts about the nearest box. An untrained one predicts squares of about
    #: 15 strides and nearly equal scores, as YOLO does.
    is_trained: bool = True
    strides: Sequence[int] = (8, 16, 32)
    #: Mixed precision, for a GPU: the logits are float16, and the work is done under autocast.
    is_mixed: bool = False

    def __str__(self) -> str:
        most, count = f"{max(self.counts):,} boxes", len(self.counts)
        boxes = most if count == 1 else f"{count} images of up to {most}"
        model = "trained" if self.is_trained else "untrained"
        return f"{boxes}, {self.side} px, {model}{MIXED if self.is_mixed else ''}"

    def in_their_precision(self, run: Callable[[], Any]) -> Callable[[], Any]:
        return under_autocast(run) if self.is_mixed else run

    @property
    def pairs(self) -> int:
        anchors = sum((self.side // stride) ** 2 for stride in self.strides)
        return len(self.counts) * max(self.counts) * anchors

    def scene(self, device: torch.device, number: int = 0) -> Scene:
        chance, count = generator(number), self.counts[number]
        axes = [(torch.arange(self.side // stride) + 0.5) * stride for stride in self.strides]
        grids = [torch.cartesian_prod(axis, axis).flip(1) for axis in axes]
        points, levels = torch.cat(grids), [len(grid) for grid in grids]
        strides = torch.tensor(self.strides).float().repeat_interleave(torch.tensor(levels))
        place, size = torch.rand(2, count, 2, generator=chance)
        size = 6 * (200 / 6) ** size
        low = place * (self.side - size)
        boxes = torch.cat([low, low + size], 1)
        labels = torch.randint(self.classes, (count,), generator=chance)

        noise = torch.randn(len(points), 4, generator=chance) / 10
        logits = torch.randn(len(points), self.classes, generator=chance)
        if self.is_trained and count:
            centres = low + size / 2
            own = torch.cat([torch.cdist(some, centres).argmin(1) for some in points.split(1024)])
            predicted, logits = boxes[own] + noise * size[own].repeat(1, 2), logits - 6
            logits[torch.arange(len(points)), labels[own]] += 5
        else:
            reach = (7.5 + noise) * strides[:, None]
            predicted = torch.cat([points - reach[:, :2], points + reach[:, 2:]], 1)
            logits = logits / 10 - 4.6
        logits = logits.half() if self.is_mixed else logits
        moved = (x.to(device) for x in (boxes, labels, points, strides, predicted, logits))
        boxes, labels, points, strides, predicted, logits = moved
        return Scene(boxes, labels, points, strides, levels, predicted, logits)

    def padded(self, device: torch.device) -> list[Tensor]:
        """Scores, predictions, points, labels, boxes, and the mask of real boxes."""
        scenes = [self.scene(device, number) for number in range(len(self.counts))]
        truth = ((x.labels[:, None], x.boxes, torch.ones_like(x.boxes[:, :1])) for x in scenes)
        return [
            torch.stack([x.logits for x in scenes]).sigmoid(),
            torch.stack([x.predicted for x in scenes]),
            scenes[0].points.to(scenes[0].logits.dtype),
            *(torch.nn.utils.rnn.pad_sequence(list(x), batch_first=True) for x in zip(*truth)),
        ]


def centred(boxes: Tensor) -> Tensor:
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1)

"""What a top-k assigner is given: one image's boxes, and a model's predictions for them."""

import math
import os
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from support import pairs

KINDS = ("trained", "untrained", "whole numbers", "tiny", "duplicates", "collapsed")

#: More of each kind, for a longer search by hand.
SEEDS = range(int(os.environ.get("TEST_SCENES", 1)))


def image(kind, count, side=320, classes=5, seed=0):
    """The last box holds the last anchors, where torch's scalar code takes over from its vectors."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(shape, generator=generator)

    points, strides = pairs.grid(side)
    least, most = (0.5, 12) if kind == "tiny" else (6, side / 3)
    size = least * (most / least) ** uniform(count, 2)
    low = uniform(count, 2) * (side - size)
    boxes = torch.cat([low, low + size], 1)
    boxes[-1:] = torch.tensor([side - 99.0, side - 67, side, side])
    labels = (uniform(count) * classes).long()
    if kind == "duplicates":
        copies = (uniform(count) * count / 3).long()
        boxes, labels = boxes[copies], labels[copies]

    reach = strides[:, None] * (1 + uniform(len(points), 4) * 3)
    logits = uniform(len(points), classes) * 8 - 6
    if kind in ("untrained", "whole numbers"):
        reach, logits = strides[:, None].expand(-1, 4) * 3, torch.full_like(logits, -4.5)
    if kind == "whole numbers":
        boxes = (boxes / 4).round() * 4
    if kind == "collapsed":  # as RTMDet's are at first
        reach = uniform(len(points), 4) * 0.2 + 0.01
    predicted = torch.cat([points - reach[:, :2], points + reach[:, 2:]], 1)
    if kind in ("trained", "duplicates", "tiny", "NaN") and count:
        own = boxes[torch.cdist(points, (boxes[:, :2] + boxes[:, 2:]) / 2).argmin(1)]
        noise = (uniform(len(points), 4) - 0.5) * (own[:, 2:] - own[:, :2]).repeat(1, 2)
        predicted = own + noise * 0.5
    if kind == "NaN":
        predicted[seed::97, 1], predicted[5::301, 2] = math.nan, math.inf
    return SimpleNamespace(
        boxes=boxes,
        labels=labels,
        points=points,
        strides=strides,
        predicted=predicted,
        logits=logits,
    )


class Workload(NamedTuple):
    counts: tuple
    side: int = 320
    classes: int = 5

    def images(self, kind, seed):
        numbered = enumerate(self.counts, seed * len(self.counts))
        return [image(kind, count, self.side, self.classes, n) for n, count in numbered]


def workload(count, classes=5):
    """A number stands for an image of that many boxes, after one of a few and an empty one."""
    return count if isinstance(count, Workload) else Workload((7, 0, count), classes=classes)


_ORDINARY = tuple(6 * (7 * number % 16) for number in range(16))  # from 0 to 90

#: The batches whose costs the docs give, and quicker ones that differ as much from each other.
BATCHES = {
    "ordinary": Workload(_ORDINARY, 640, 80),
    "crowded": Workload((*_ORDINARY[:-1], 500), 640, 80),
}
SMALL_BATCHES = {"few": Workload((0, 6, 3), 160, 80), "more": Workload(_ORDINARY, 192, 80)}


def batch(kind, counts, seed=0, **options):
    """Scores, predictions, points, labels, boxes and mask, padded to the most crowded image."""
    images = Workload(counts, **options).images(kind, seed)

    def padded(tensors):
        return torch.nn.utils.rnn.pad_sequence(list(tensors), batch_first=True)

    return (
        torch.stack([x.logits for x in images]).sigmoid(),
        torch.stack([x.predicted for x in images]),
        images[0].points,
        padded(x.labels[:, None] for x in images),
        padded(x.boxes for x in images),
        padded(torch.ones_like(x.boxes[:, :1]) for x in images),
    )


def centred(corners):
    return torch.cat(
        [(corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]], -1
    )


def squares(scene, size):
    half = scene.strides[:, None] * size / 2
    return torch.cat([scene.points - half, scene.points + half], 1)


def blobs(count, side, largest, seed=0, points=1000):
    """Wavy polygons as ultralytics' loader has them, with radii from 3 to `largest`."""
    chance, angle = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, points)
    radius = np.exp(chance.uniform(np.log(3), np.log(largest), (count, 1)))
    radius = radius * (1 + 0.3 * np.sin(angle * chance.integers(2, 7, (count, 1))))
    around = radius[..., None] * np.stack([np.cos(angle), np.sin(angle)], -1)
    return (chance.uniform(0, side, (count, 1, 2)) + around).astype(np.float32)


def hard_polygons(most=300, scenes=40):
    """An image's size, its polygons and a ratio. They cross themselves and the image's edges."""
    chance = np.random.default_rng(0)
    for seed in range(scenes):
        ratio, count = [4, 4, 1, 2, 3, 8][seed % 6], min(most, [1, 9, 40, 200, 300][seed % 5])
        size = tuple(int(x) * ratio + (seed % 7 == 6) for x in chance.integers(8, 50, 2))
        polygons = blobs(count, max(size), 60, seed, points=[4, 30, 1000][seed // 6 % 3])
        if seed % 4 == 1:
            polygons = chance.permuted(polygons[:, :40], axis=1) * 1.5 - 20
        polygons[::7] = polygons[::7, :1]  # dots, whose masks may be blank
        yield (
            size,
            polygons.clip(0, size[::-1]).astype(np.float32) if seed % 2 == 0 else polygons,
            ratio,
        )

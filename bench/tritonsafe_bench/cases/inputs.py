"""Inputs shaped like a detector's."""

from __future__ import annotations

import torch
from torch import Tensor

HEIGHT, WIDTH = 800, 1344


def generator(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _level(stride: int, cell: Tensor) -> Tensor:
    """The anchors with half-sides `cell` at each place, in the order that detectors keep them."""
    ys, xs = (torch.arange(0.0, side, stride) for side in (HEIGHT, WIDTH))
    centres = torch.cartesian_prod(ys, xs).flip(1).repeat(1, 2)
    return (centres[:, None] + torch.cat([-cell, cell], 1)).view(-1, 4)


def _shapes(size: int) -> Tensor:
    """Half the width and height of anchors of one area, at ratios of 1:2, 1:1 and 2:1."""
    tall = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64).sqrt()
    return (torch.stack([1 / tall, tall], 1) * size / 2).float()


def fpn_anchors() -> Tensor:
    """The 268,569 anchors of Faster R-CNN's five levels: three shapes at each place."""
    return torch.cat([_level(stride, _shapes(8 * stride).round()) for stride in (4, 8, 16, 32, 64)])


def c4_anchors() -> Tensor:
    """The 63,000 anchors of detectron2's C4 models: five sizes by three shapes, at stride 16."""
    return _level(16, torch.cat([_shapes(size) for size in (32, 64, 128, 256, 512)]))


def boxes(count: int, seed: int = 0) -> Tensor:
    """Sides of 12 to 245 px, evenly spread on a logarithmic scale, inside the image."""
    place, size = torch.rand(2, count, 2, generator=generator(seed))
    size = 12 * (245 / 12) ** size
    low = place * (torch.tensor([WIDTH, HEIGHT]) - size)
    return torch.cat([low, low + size], 1)


def mask(rows: int, density: float, device: torch.device) -> Tensor:
    """`rows` masks of 1024 x 1024."""
    size = rows * 2**20
    if density >= 0.01:
        one = torch.rand(1024, 1024, generator=generator()) < density
        return one.to(device).repeat(rows, 1, 1)
    found = torch.zeros(size, dtype=torch.bool, device=device)
    for position in torch.randint(size, (int(size * density),), generator=generator()).split(2**20):
        found.index_fill_(0, position.to(device), True)
    return found.view(rows, 1024, 1024)


def box_lists(count: int, device: torch.device, most: int = 40) -> list[Tensor]:
    lengths = torch.randint(1, most, (count,), generator=generator()).tolist()
    return [boxes(length, seed).to(device) for seed, length in enumerate(lengths)]

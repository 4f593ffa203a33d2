"""The matching in plain torch, on the points x boxes matrix."""

from __future__ import annotations

import torch
from torch import Tensor

#: mmdet gives this area to a box that does not suit a point. torchvision takes areas from it.
VAST = 1e8


def match(boxes: Tensor, points: Tensor, limits: Tensor, is_mmdet: bool) -> tuple[Tensor, Tensor]:
    """Each point's box, and whether that is no match. A radius of infinity is no limit in mmdet."""
    (low, high), points = boxes.split(2, 1), points[:, None]
    radius, least, most = limits[:, None].unbind(2)
    centres, areas = (low + high) / 2, (high - low).prod(1)
    sides = torch.cat([points - low, high - points], 2)
    suits, farthest = (sides > 0).all(2), sides.amax(2)
    if is_mmdet:
        is_off = (points <= centres - radius[..., None]) | (points >= centres + radius[..., None])
        suits &= ~is_off.any(2) & (least <= farthest) & (farthest <= most)
        merit, box = (-areas).where(suits, areas.new_full((), -VAST)).max(1)
        return box, merit == -VAST
    suits &= ((points - centres).abs().amax(2) < radius) & (least < farthest) & (farthest < most)
    merit, box = (suits * (VAST - areas)).max(1)
    return box, merit < 1e-5

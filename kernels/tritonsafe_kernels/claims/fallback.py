"""Those steps in plain torch, on one image's boxes x anchors matrices."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

#: Cells, which are the anchors of all images, and listed pairs are numbered in 31 bits.
MOST = 2**31 - 2**10

#: Coordinates up to this size have areas, and sums of those, that are finite in float32.
LARGEST = 1e15


class Targets(NamedTuple):
    """For each image and anchor."""

    box: Tensor
    is_foreground: Tensor
    labels: Tensor
    corners: Tensor
    #: One for each class in task-aligned assignment. In dynamic-k it is the IoU, or 0.
    weights: Tensor


def is_among_top(values: Tensor, k: Tensor | int) -> Tensor:
    """Whether each is one of the `k` greatest in its row."""
    order = torch.sort(values, dim=1, descending=True, stable=True).indices
    return order.argsort(1) < k


def winners(is_claimed: Tensor, merit: Tensor) -> Tensor:
    """An anchor with several claims goes to the first box of most `merit`, claimant or not."""
    best = torch.arange(len(merit), device=merit.device)[:, None] == merit.argmax(0)
    return torch.where(is_claimed.sum(0) > 1, best, is_claimed)

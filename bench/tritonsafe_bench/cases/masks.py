"""`mask_iou` beside a product of floats, and `encode_masks` beside pycocotools."""

from __future__ import annotations

import importlib
import importlib.util
from functools import partial
from typing import Any, Iterator

import numpy as np
import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases.encoding import Masks, Shape, noise, ragged_objects
from tritonsafe_bench.cases.frameworks import missing
from tritonsafe_bench.contest import OURS, Case, Contender, Contest


def small_objects(shape: Shape, device: torch.device) -> Tensor:
    """Discs of 16 to 48 px across, as nuclei are. Every page of the memory is in use."""
    count, height, width = shape
    masks = torch.zeros(shape, dtype=torch.bool, device=device)
    rows, columns = torch.arange(height, device=device), torch.arange(width, device=device)
    places = torch.rand(count, 3, generator=torch.Generator().manual_seed(0)).tolist()
    for mask, (y, x, size) in zip(masks, places):
        distance = (rows[:, None] - y * height) ** 2 + (columns - x * width) ** 2
        torch.lt(distance, (8 + 16 * size) ** 2, out=mask)
    return masks


#: Their names, and how many masks there are on each side of the IoU. The first side is encoded.
_INPUTS: list[tuple[str, Masks, int, int, int]] = [
    ("small masks", small_objects, 300, 100, 1024),
    ("large masks", ragged_objects, 100, 7, 640),
    ("large masks", ragged_objects, 7, 7, 640),
    ("masks of noise", noise, 16, 16, 1024),
]


def _iou_by_floats(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.flatten(1).float(), b.flatten(1).float()
    shared = a @ b.t()
    return shared / (a.sum(1)[:, None] + b.sum(1) - shared).clamp(min=1)


def _iou(make: Masks, count: int, others: int, side: int, device: torch.device) -> Contest:
    """The second side is some of the first, a few pixels away, as labels are to predictions."""
    a = make((count, side, side), device)
    b = a[:others].roll((2, 3), (1, 2))
    ours = Contender(OURS, partial(tritonsafe.mask_iou, a, b))
    floats = 4 * (a.numel() + b.numel())
    peer = Contender("floats", partial(_iou_by_floats, a, b), needs_bytes=floats)
    return Contest([ours, peer], bytes_moved=a.numel() + b.numel(), has_backends=True)


def _encoding(make: Masks, count: int, side: int, device: torch.device) -> Contest:
    if not importlib.util.find_spec("pycocotools"):
        return missing("pycocotools")
    encode = importlib.import_module("pycocotools.mask").encode
    masks = make((count, side, side), device)

    def one_by_one() -> list[Any]:
        return [encode(np.asfortranarray(mask)) for mask in masks.cpu().numpy().view(np.uint8)]

    ours = Contender(OURS, partial(tritonsafe.encode_masks, masks))
    return Contest([ours, Contender("pycocotools", one_by_one)], has_backends=True)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for kind, make, count, others, side in _INPUTS:
        yield Case(
            "mask_iou",
            f"{count} x {others} {kind}, {side} px",
            partial(_iou, make, count, others, side, device),
            needs_bytes=(count + others) * side**2,
        )
        yield Case(
            "encode_masks",
            f"{count} {kind}, {side} px",
            partial(_encoding, make, count, side, device),
            needs_bytes=count * side**2,
        )

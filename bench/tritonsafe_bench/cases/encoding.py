"""SAM's run-length encoding of masks, patched and stock."""

from __future__ import annotations

import importlib
import importlib.util
from functools import partial
from typing import Callable, Iterator, Tuple

import torch
from torch import Tensor
from torch.nn import functional as F

import tritonsafe
from tritonsafe_bench.cases.frameworks import missing
from tritonsafe_bench.contest import OURS, Case, Contender, Contest

Shape = Tuple[int, int, int]
Masks = Callable[[Shape, torch.device], Tensor]

#: They have the same function.
_PACKAGES = ("segment_anything", "sam2")


def ragged_objects(shape: Shape, device: torch.device) -> Tensor:
    """Made as SAM's are, by enlarging 256 x 256 logits: blobs with ragged edges, holes and specks.

    They are from a twentieth to four fifths of the image across.
    """
    generator, steps = torch.Generator().manual_seed(0), torch.linspace(0, 1, 256)
    masks = torch.empty(shape, dtype=torch.bool, device=device)
    for mask in masks:
        y, x, size = torch.rand(3, generator=generator)
        distance = torch.hypot(steps[:, None] - y, steps - x) / (0.025 * 16**size)
        logits = 1 - distance[None, None]
        for cells, strength in ((12, 0.25), (64, 0.08)):
            noise = torch.randn(1, 1, cells, cells, generator=generator)
            logits += strength * F.interpolate(noise, (256, 256), mode="bilinear")
        mask.copy_(F.interpolate(logits.to(device), shape[1:], mode="bilinear")[0, 0] > 0)
    return masks


def noise(shape: Shape, device: torch.device) -> Tensor:
    """The worst case, with a run for every second pixel."""
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5).to(device)


_INPUTS: list[tuple[str, Masks, Shape]] = [
    ("objects", ragged_objects, (1, 1024, 1024)),
    ("objects", ragged_objects, (16, 480, 640)),
    (
        "objects",
        ragged_objects,
        (192, 1024, 1024),
    ),  # the mask generator's 64 points, with 3 masks each
    ("objects", ragged_objects, (48, 1500, 2250)),
    ("noise", noise, (1, 1024, 1024)),
    ("noise", noise, (16, 1024, 1024)),
    ("objects (past 2^31)", ragged_objects, (2100, 1024, 1024)),
]


def _contest(package: str, make: Masks, shape: Shape, device: torch.device) -> Contest:
    encode = importlib.import_module(f"{package}.utils.amg").mask_to_rle_pytorch
    masks = make(shape, device)
    run = partial(encode, masks)

    def patch() -> None:
        tritonsafe.activate()
        encode(masks[:1])  # a first call runs the probes

    stock = Contender("stock", run, prepare=tritonsafe.deactivate, needs_bytes=2 * masks.numel())
    return Contest([Contender(OURS, run, prepare=patch), stock], least_rounds=5)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    package = next(filter(importlib.util.find_spec, _PACKAGES), None)
    if package is None:
        yield Case("mask_to_rle", "SAM", partial(missing, _PACKAGES[0]))
        return
    for kind, make, shape in _INPUTS:
        count, height, width = shape
        yield Case(
            "mask_to_rle",
            f"{count:,} x {height} x {width} {kind}",
            partial(_contest, package, make, shape, device),
            needs_bytes=count * height * width,
        )

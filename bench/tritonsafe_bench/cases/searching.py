"""`nonzero` and `masked_select`."""

from __future__ import annotations

from functools import partial
from typing import Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases import inputs
from tritonsafe_bench.contest import OURS, Case, Contender, Contest


def _chunked(masks: Tensor) -> Tensor:
    parts = [piece.nonzero() for piece in masks.split(64)]
    for number, part in enumerate(parts):
        part[:, 0] += 64 * number
    return torch.cat(parts)


def _nonzero(rows: int, density: float, device: torch.device) -> Contest:
    masks = inputs.mask(rows, density, device)
    contenders = [
        Contender(OURS, partial(tritonsafe.nonzero, masks)),
        Contender("eager torch", masks.nonzero),
    ]
    if rows > 64:
        contenders.append(Contender("chunked torch", lambda: _chunked(masks)))
    return Contest(contenders, int(masks.numel() * (1 + 24 * density)), has_backends=True)


def _masked_select(rows: int, density: float, device: torch.device) -> Contest:
    masks = inputs.mask(rows, density, device)
    x = torch.arange(masks.numel(), device=device).view(masks.shape).float()
    contenders = [
        Contender(OURS, partial(tritonsafe.masked_select, x, masks)),
        Contender("eager torch", lambda: x.masked_select(masks)),
        Contender("x[mask]", lambda: x[masks]),
    ]
    return Contest(contenders, int(masks.numel() * (1 + 8 * density)), has_backends=True)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    sizes = [
        (1, 1e-4),
        (64, 1e-4),
        (640, 1e-4),
        (64, 1e-6),
        (64, 1e-2),
        (1, 0.5),
        (16, 0.5),
        (2100, 1e-5),
    ]
    for rows, density in sizes:
        name = f"{rows:,} x 1024 x 1024 bool, density {density:g}"
        if rows > 2048:
            name += " (past 2^31)"
        in_quick = (rows, density) in ((64, 1e-4), (1, 0.5))
        yield Case(
            "nonzero", name, partial(_nonzero, rows, density, device), in_quick, rows * 2**20
        )
    for density in (1e-4, 0.5):
        name = f"16 x 1024 x 1024 float32, density {density:g}"
        yield Case(
            "masked_select", name, partial(_masked_select, 16, density, device), density < 0.1
        )

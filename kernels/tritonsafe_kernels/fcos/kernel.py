"""The matching in one launch, exact for any float32 input. This compiles from Triton 2.1."""

from typing import Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.culling.device import aligned
from tritonsafe_kernels.fcos import fallback
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.rounding import larger, multiply

#: The points of a program, which is one warp and visits every box. Not tuned on a GPU.
BLOCK = 32

VAST = tl.constexpr(fallback.VAST)


@triton.jit(do_not_specialize=["box_count", "point_count"])
def fcos_kernel(  # type: ignore[no-untyped-def]
    boxes, points, limits, winners, are_unmatched, box_count, point_count,
    MMDET: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    number = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    point = tl.minimum(number, point_count - 1)
    x, y, own = tl.load(points + point * 2), tl.load(points + point * 2 + 1), limits + point * 3
    radius, least, most = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    best, winner, box = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32), 0
    row = boxes
    while box < box_count:
        x1, y1, x2, y2 = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        u, v, area = multiply(x1 + x2, 0.5), multiply(y1 + y2, 0.5), multiply(x2 - x1, y2 - y1)
        suits = (x - x1 > 0) & (y - y1 > 0) & (x2 - x > 0) & (y2 - y > 0)
        farthest = larger(larger(x - x1, y - y1), larger(x2 - x, y2 - y))
        if MMDET:
            is_off = (x <= u - radius) | (x >= u + radius) | (y <= v - radius) | (y >= v + radius)
            suits &= ~is_off & (least <= farthest) & (farthest <= most)
            merit = tl.where(suits, -area, -VAST)
        else:
            suits &= (tl.abs(x - u) < radius) & (tl.abs(y - v) < radius)
            suits &= (least < farthest) & (farthest < most)
            merit = multiply(tl.where(suits, 1.0, 0.0), VAST - area)
        is_better = (box == 0) | (merit > best) | ((merit != merit) & (best == best))
        best, winner = tl.where(is_better, merit, best), tl.where(is_better, box, winner)
        box, row = box + 1, row + 4
    tl.store(winners + number, winner, number < point_count)
    tl.store(are_unmatched + number, best == -VAST if MMDET else best < 1e-5, number < point_count)


def match(boxes: Tensor, points: Tensor, limits: Tensor, is_mmdet: bool) -> Tuple[Tensor, Tensor]:
    count = len(points)
    box, is_unmatched = (boxes.new_empty(count, dtype=x) for x in (torch.int64, torch.bool))
    arguments = *map(aligned, (boxes, points, limits)), box, is_unmatched, len(boxes), count
    constants = {"MMDET": is_mmdet, "BLOCK": BLOCK, "num_warps": 1}
    launch(fcos_kernel, triton.cdiv(count, BLOCK), boxes.device, *arguments, **constants)
    return box, is_unmatched

"""The costs in one launch, with the bits of torch's separate ops. This compiles from Triton 2.1."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.block_cost.fallback import Batch, Rules
from tritonsafe_kernels.culling.device import aligned
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.rounding import divide, larger, multiply, smaller

#: The queries of a program, which has one box. 300 queries fill five. Not tuned on a GPU.
BLOCK = 64

#: How the predictions' corners are rounded. torch computes on 16-bit numbers in float32, and rounds
#: after each op.
_ROUNDING = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


@triton.jit
def _rounded(x: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    if ROUNDING == 1:
        x = x.to(tl.float16).to(tl.float32)
    elif ROUNDING == 2:  # by hand, since the interpreter truncates, and old GPUs have no bfloat16
        bits = x.to(tl.int32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def _ends(  # type: ignore[no-untyped-def]
    centre, size, CLAMPS: tl.constexpr, ROUNDING: tl.constexpr
):  # fmt: skip
    if CLAMPS:
        size = tl.where(size < 0, 0.0, size)
    reach = _rounded(multiply(size, 0.5), ROUNDING)
    return _rounded(centre - reach, ROUNDING), _rounded(centre + reach, ROUNDING)


@triton.jit
def _box(  # type: ignore[no-untyped-def]
    place, step, CLAMPS: tl.constexpr, YOLO: tl.constexpr, ROUNDING: tl.constexpr
):  # fmt: skip
    """Its centre, size, corners and area."""
    x, y = tl.load(place), tl.load(place + step)
    w, h = tl.load(place + 2 * step), tl.load(place + 3 * step)
    x1, x2 = _ends(x, w, CLAMPS, ROUNDING)
    y1, y2 = _ends(y, h, CLAMPS, ROUNDING)
    area = _rounded(multiply(w, h), ROUNDING) if YOLO else multiply(x2 - x1, y2 - y1)
    area = tl.where((x2 - x1 >= 0) & (y2 - y1 >= 0), area, float("nan"))
    return x, y, w, h, x1, y1, x2, y2, area


@triton.jit(do_not_specialize=["image_step", "query_step", "side_step", "queries"])
def block_cost_kernel(  # type: ignore[no-untyped-def]
    predicted, boxes, images, by_class, result, image_step, query_step, side_step, queries,
    l1_weight, giou_weight, eps, CLAMPS: tl.constexpr, YOLO: tl.constexpr, FLOORS: tl.constexpr,
    ROUNDING: tl.constexpr, PARTNER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program, blocks = tl.program_id(0), (queries + BLOCK - 1) // BLOCK
    row = (program // blocks).to(tl.int64)
    number = (program % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    query = tl.minimum(number, queries - 1)
    own = predicted + tl.load(images + row) * image_step + query * query_step
    x, y, w, h, x1, y1, x2, y2, area = _box(own, side_step.to(tl.int64), CLAMPS, YOLO, ROUNDING)
    u, v, s, t, u1, v1, u2, v2, true_area = _box(boxes + row * 4 + query * 0, 1, CLAMPS, YOLO, 0)

    width, height = smaller(x2, u2) - larger(x1, u1), smaller(y2, v2) - larger(y1, v1)
    overlap = multiply(larger(width, 0.0), larger(height, 0.0))
    union = area + true_area - overlap
    hull = multiply(larger(x2, u2) - smaller(x1, u1), larger(y2, v2) - smaller(y1, v1))
    if YOLO:
        union, hull = union + eps, hull + eps
        by_giou = 1 - (divide(overlap, union) - divide(hull - union, hull))
    elif FLOORS:
        by_giou = divide(hull - union, larger(hull, eps)) - divide(overlap, larger(union, eps))
    else:
        by_giou = divide(hull - union, hull + eps) - divide(overlap, union + eps)

    a, b, c, d = tl.abs(x - u), tl.abs(y - v), tl.abs(w - s), tl.abs(h - t)
    if PARTNER == 0:
        distance = a + b + c + d
    elif PARTNER == 1:
        distance = (a + b) + (c + d)
    else:
        distance = (a + c) + (b + d)
    cost = multiply(distance, l1_weight) + tl.load(by_class + row * queries + query)
    cost += multiply(by_giou, giou_weight)
    tl.store(result + row * queries + number, cost, number < queries)


def costs(batch: Batch, rules: Rules) -> Tensor:
    predicted, (rows, queries) = batch.predicted.float(), batch.by_class.shape
    result = predicted.new_empty((rows, queries))
    tensors = predicted, *map(aligned, (batch.boxes, batch.images, batch.by_class.float())), result
    numbers = map(float, (rules.l1_weight, rules.giou_weight, rules.eps))
    launch(
        block_cost_kernel, rows * triton.cdiv(queries, BLOCK), predicted.device,
        *tensors, *predicted.stride(), queries, *numbers,
        CLAMPS=rules.clamps_sizes, YOLO=rules.guard == "yolo", FLOORS=rules.guard == "floors",
        ROUNDING=_ROUNDING[batch.predicted.dtype], PARTNER=rules.partner, BLOCK=BLOCK, num_warps=2,
    )  # fmt: skip
    return result

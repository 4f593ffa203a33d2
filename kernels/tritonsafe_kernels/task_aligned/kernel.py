"""The assignment in Triton, with one host sync.

A program takes one box, and lists the anchors that may matter to it, with their IoUs and scores.
That runs twice: to count, and after the sync to write. `pow` and `atan` are left to torch, since a
kernel's would round differently. `claims` does the rest.

Every box also lists the first k anchors. Where it has fewer than k metrics above 0, those are the
zeros that a top-k of its whole row would take. This compiles from Triton 2.1.
"""

from typing import Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.claims import fallback as limits
from tritonsafe_kernels.claims.fallback import Targets
from tritonsafe_kernels.claims.kernel import Claims, start_of
from tritonsafe_kernels.culling.device import aligned
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.memory import unfilled
from tritonsafe_kernels.rounding import divide, larger, multiply, smaller
from tritonsafe_kernels.task_aligned import fallback
from tritonsafe_kernels.task_aligned.fallback import Batch, Rules

#: The anchors that a program of four warps takes at a time. Not tuned on a GPU.
BLOCK = 256

MARGIN, ASPECT_WEIGHT = tl.constexpr(fallback.MARGIN), tl.constexpr(fallback.ASPECT_WEIGHT)
PLAIN_EPS, COMPLETE_EPS = tl.constexpr(fallback.PLAIN_EPS), tl.constexpr(fallback.COMPLETE_EPS)
ONE_AND_EPS = tl.constexpr(1 + fallback.COMPLETE_EPS)
LARGEST, TOO_MANY = tl.constexpr(limits.LARGEST), tl.constexpr(limits.MOST + 1)

#: For each dtype of scores: the integers that they are moved as, and the bits of 1.0.
_WORDS = {
    torch.float32: (torch.int32, 0x3F800000),
    torch.float16: (torch.int16, 0x3C00),
    torch.bfloat16: (torch.int16, 0x3F80),
}


@triton.jit
def _square(x: tl.tensor) -> tl.tensor:
    return multiply(x, x)


@triton.jit
def _is_between(
    x: tl.tensor, low: tl.tensor, high: tl.tensor, least: tl.tensor, length: tl.tensor
) -> tl.tensor:
    centre, side = multiply(low + high, 0.5), high - low
    half = multiply(tl.where(side < least, length, side), 0.5)
    low, high = tl.where(least > 0, centre - half, low), tl.where(least > 0, centre + half, high)
    return (x - low > MARGIN) & (high - x > MARGIN)


@triton.jit
def _projects_onto(x: tl.tensor, y: tl.tensor, origin: tl.tensor, end: tl.tensor) -> tl.tensor:
    x0, y0 = tl.load(origin), tl.load(origin + 1)
    across, down = tl.load(end) - x0, tl.load(end + 1) - y0
    along = multiply(x - x0, across) + multiply(y - y0, down)
    return (along >= 0) & (along <= _square(across) + _square(down))


@triton.jit
def _iou(own: tl.tensor, other: tl.tensor, turn: tl.tensor, adds_eps_last: tl.tensor) -> tl.tensor:
    """Of a box and some predictions, or NaN. With the `turn` between their aspects, it is CIoU."""
    x1, y1, x2, y2 = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    u1, v1, u2, v2 = tl.load(other), tl.load(other + 1), tl.load(other + 2), tl.load(other + 3)
    across, down = smaller(x2, u2) - larger(x1, u1), smaller(y2, v2) - larger(y1, v1)
    common = multiply(larger(across, 0.0), larger(down, 0.0))
    if turn is None:
        area = multiply(larger(x2 - x1, 0.0), larger(y2 - y1, 0.0))
        other_area = multiply(larger(u2 - u1, 0.0), larger(v2 - v1, 0.0))
        iou = divide(common, area + other_area - common + PLAIN_EPS)
    else:
        area = multiply(x2 - x1, y2 - y1 + COMPLETE_EPS)
        other_area = multiply(u2 - u1, v2 - v1 + COMPLETE_EPS)
        iou = divide(common, area + other_area - common + COMPLETE_EPS)
        across, down = larger(x2, u2) - smaller(x1, u1), larger(y2, v2) - smaller(y1, v1)
        diagonal = _square(across) + _square(down) + COMPLETE_EPS
        apart = multiply(_square(u1 + u2 - x1 - x2) + _square(v1 + v2 - y1 - y2), 0.25)
        shape = multiply(_square(turn), ASPECT_WEIGHT)
        whole = shape - iou + ONE_AND_EPS
        whole = tl.where(adds_eps_last != 0, 1.0 - iou + shape + COMPLETE_EPS, whole)
        iou -= divide(apart, diagonal) + multiply(shape, divide(shape, whole))
    size = tl.abs(x1) + tl.abs(y1) + tl.abs(x2) + tl.abs(y2)
    size += tl.abs(u1) + tl.abs(v1) + tl.abs(u2) + tl.abs(v2)
    return tl.where(size < LARGEST, tl.where(iou <= 0, 0.0, iou), float("nan"))


@triton.jit(
    do_not_specialize=[
        "room", "cell_count", "per_image", "anchors", "classes", "first", "one", "adds_eps_last"
    ]
)  # fmt: skip
def inside_kernel(  # type: ignore[no-untyped-def]
    scores, predicted, points, labels, are_real, boxes, outlines, angles,
    ends, cell_list, iou_list, score_list,
    room, cell_count, per_image, anchors, classes, first, one, adds_eps_last, least, length,
    ALL_PAIRS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With no `room` it writes each box's count to `ends`, or too many if its input is odd."""
    box = tl.program_id(0).to(tl.int64)
    first_cell = (tl.program_id(0) // per_image).to(tl.int64) * anchors
    label, is_real, own = tl.load(labels + box), tl.load(are_real + box) != 0, boxes + box * 4
    is_odd = tl.zeros((BLOCK,), tl.int32) + ((label < 0) | (label >= classes)).to(tl.int32)
    label = tl.minimum(tl.maximum(label, 0), classes - 1)
    matters = is_real
    if ALL_PAIRS:  # stock measures the padding too, but a row that repeats the last wins nothing
        last = box - (tl.program_id(0) % per_image > 0).to(tl.int64)
        matters |= (last == box) | (tl.load(labels + last) != label)
        for side in tl.static_range(4):
            matters |= tl.load(boxes + last * 4 + side) != tl.load(own + side)
    start, end, slot = 0, tl.where(matters, anchors, first), 0
    if room > 0:
        slot = start_of(ends, box)
    while start < end:
        number = start + tl.arange(0, BLOCK)
        anchor = tl.minimum(number, anchors - 1).to(tl.int64)
        x, y = tl.load(points + anchor * 2), tl.load(points + anchor * 2 + 1)
        if outlines is None:
            is_inside = _is_between(x, tl.load(own), tl.load(own + 2), least, length)
            is_inside &= _is_between(y, tl.load(own + 1), tl.load(own + 3), least, length)
        else:
            corner = outlines + box * 8
            is_inside = _projects_onto(x, y, corner, corner + 2)
            is_inside &= _projects_onto(x, y, corner, corner + 6)
        is_inside &= number < tl.where(is_real, anchors, 0)
        is_measured = number < anchors if ALL_PAIRS else is_inside
        is_listed = is_inside | (number < first)
        if tl.max((is_measured | is_listed).to(tl.int32), 0) > 0:
            cell, iou = first_cell + anchor, tl.zeros((BLOCK,), tl.float32)
            if angles is not None:
                turn = tl.load(angles + cell) - tl.load(angles + cell_count + box)
                iou = _iou(own, predicted + cell * 4, turn, adds_eps_last)
            elif outlines is None:
                iou = _iou(own, predicted + cell * 4, None, adds_eps_last)
            iou = tl.where(is_measured, iou, 0.0)
            score = tl.load(scores + cell * classes + label, is_measured, other=0)
            is_odd |= (~(iou <= 2.0) | (score < 0) | (score > one)).to(tl.int32)
            is_listed |= iou > 0
            if room > 0:
                place = slot + tl.cumsum(is_listed.to(tl.int32), 0) - 1
                tl.store(cell_list + place, tl.where(is_inside, cell, ~cell), is_listed)
                tl.store(score_list + place, score, is_listed)
                tl.store(iou_list + place, iou, is_listed)
            slot += tl.sum(is_listed.to(tl.int32), 0)
        start += BLOCK
    if room == 0:
        tl.store(ends + box, tl.where(tl.max(is_odd, 0) > 0, TOO_MANY, slot))


def assign(batch: Batch, rules: Rules) -> Optional[Targets]:
    """None if a label is out of range, or an IoU or a score is not an ordinary number."""
    (images, anchors, classes), per_image = batch.scores.shape, batch.boxes.shape[1]
    cell_count, rows, device = images * anchors, images * per_image, batch.boxes.device
    if rules.is_complete:  # one copy lays out both, and their angles then take four launches
        both = torch.cat([batch.predicted.flatten(0, 1), batch.boxes.flatten(0, 1)])
        predicted, boxes, angles = (
            both[:cell_count],
            both[cell_count:],
            fallback.aspect_angles(both),
        )
    else:
        predicted, boxes = (aligned(x).flatten(0, 1) for x in (batch.predicted, batch.boxes))
        angles = None
    word, one = _WORDS[batch.scores.dtype]
    labels, ends = aligned(batch.labels), unfilled((rows,), torch.int64, boxes)
    outlines = None if batch.outlines is None else aligned(batch.outlines)
    given = aligned(batch.scores).view(word), predicted, aligned(batch.points), labels
    truth = aligned(batch.is_real), boxes, outlines, angles
    sizes = cell_count, per_image, anchors, classes, max(rules.k, rules.second_k), one
    options = int(rules.adds_eps_last), *map(float, rules.growth)

    def visit(room: int) -> "list[Tensor]":
        lists = [unfilled((room,), x, ends) for x in (torch.int32, torch.float32, word)]
        arguments = *given, *truth, ends, *lists, room, *sizes, *options
        launch(
            inside_kernel, rows, device, *arguments, ALL_PAIRS=rules.compares_all_pairs, BLOCK=BLOCK
        )
        return lists

    visit(0)
    total = int(ends.cumsum_(0)[-1])
    if total > limits.MOST:
        return None
    cells, ious, scores = visit(total)
    if batch.rotated_iou is not None:
        box = torch.searchsorted(ends, torch.arange(total, device=device), right=True)
        pairs = boxes[box], predicted[cells.clamp(min=0).long()]
        ious = batch.rotated_iou(*pairs).masked_fill(cells < 0, 0)
        if not ((ious >= 0) & (ious <= 2)).all():
            return None
    metrics = scores.view(batch.scores.dtype).pow(rules.alpha) * ious.pow(rules.beta)
    claims = Claims((images, anchors), ends, cells)
    claims.claim(metrics, ious, rules.k, rules.least_metric)
    claims.settle(ious, metrics, rules.second_k, float(rules.eps), rules.divides_first)
    return claims.targets(boxes, labels, rules.background, per_image, classes)

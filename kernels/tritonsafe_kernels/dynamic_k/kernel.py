"""The matching in Triton, with one host sync.

A cost has a logarithm and a sum over the classes, which only torch rounds as torch does. So the
kernels put a lower and an upper bound on the cost of every pair, and list the few that the bounds
cannot rule out. torch measures those, and `claims` does the rest.

A program takes one box, and sweeps its image's anchors:

1. `near_kernel` marks the candidates, and `ious_kernel` finds the box's highest IoUs.
2. `sweep_kernel` finds a limit, which k of the box's costs are sure to be within.
3. It then marks each anchor that may be within the limit, with the most that this pair may cost.
4. It counts the pairs that may be within the box's limit or the anchor's mark, and after the sync
   it lists them.

This compiles from Triton 2.1.
"""

from typing import Any, Optional

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.claims import fallback as limits
from tritonsafe_kernels.claims.fallback import Targets
from tritonsafe_kernels.claims.kernel import LOW_BITS, Claims, key_of, start_of
from tritonsafe_kernels.culling.device import INF, aligned
from tritonsafe_kernels.dynamic_k import costs
from tritonsafe_kernels.dynamic_k.costs import Batch, Rules
from tritonsafe_kernels.dynamic_k.estimates import class_terms, distance_cost, log
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.rounding import divide, larger, multiply, smaller

#: The anchors that a program takes at a time, and its warps. Not tuned on a GPU.
BLOCK, WARPS = 256, 4

#: The cells and classes that `totals_kernel` takes at a time. Not tuned.
CELLS, CLASSES = 32, 16

#: What `sweep_kernel` is to do.
LIMIT, MARK, COUNT, WRITE = (tl.constexpr(step) for step in range(4))

#: The columns of `facts`, which has a row for each box. The host reads it whole.
IMAGE, NEAR, LEAST_K, MOST_K, LISTED, IS_ODD, FACTS = (tl.constexpr(n) for n in range(7))

#: Added in any order, a sum of up to 64 IoUs is within this share of itself.
SUM_SLACK = tl.constexpr(2.0**-17)

#: Above this, a cost may be infinite in torch. Below the second, a sum is finite in float16.
HUGE, LARGEST_TOTAL = tl.constexpr(1e37), tl.constexpr(3e4)

#: The mantissa's bits that each dtype drops from float32.
_DROPPED = {torch.float32: 0, torch.float16: 2**13 - 1, torch.bfloat16: 2**16 - 1}


@triton.jit
def _rounded(x: tl.tensor, dropped: tl.tensor) -> tl.tensor:
    """To the nearest even. A sum of two narrow numbers is exact where it is subnormal."""
    bits = x.to(tl.int32, bitcast=True)
    is_odd = (bits & (dropped + 1) & ~1) != 0
    return ((bits + (dropped >> 1) + is_odd.to(tl.int32)) & ~dropped).to(tl.float32, bitcast=True)


@triton.jit
def _in_box_and_at_centre(
    own: tl.tensor, prior: tl.tensor, dropped: tl.tensor, needs_box: tl.tensor, SOFT: tl.constexpr
) -> tl.tensor:
    """Where the rules have only one of the two, it stands for both."""
    x, y = tl.load(prior), tl.load(prior + 1)
    in_box = (x > tl.load(own)) & (y > tl.load(own + 1))
    in_box &= (x < tl.load(own + 2)) & (y < tl.load(own + 3))
    at_centre = in_box
    if not SOFT:
        u, v, across, down = (
            tl.load(own + 4),
            tl.load(own + 5),
            tl.load(prior + 2),
            tl.load(prior + 3),
        )
        at_centre = (x > _rounded(u - across, dropped)) & (x < _rounded(u + across, dropped))
        at_centre &= (y > _rounded(v - down, dropped)) & (y < _rounded(v + down, dropped))
        in_box = tl.where(needs_box != 0, in_box, at_centre)
    return in_box, at_centre


@triton.jit
def _iou(
    own: tl.tensor, predicted: tl.tensor, areas: tl.tensor, cell: tl.tensor, dropped: tl.tensor,
    least_union: tl.tensor,
) -> tl.tensor:  # fmt: skip
    other = predicted + cell * 4
    across = smaller(tl.load(own + 2), tl.load(other + 2)) - larger(tl.load(own), tl.load(other))
    down = smaller(tl.load(own + 3), tl.load(other + 3))
    down -= larger(tl.load(own + 1), tl.load(other + 1))
    across, down = larger(_rounded(across, dropped), 0.0), larger(_rounded(down, dropped), 0.0)
    common = multiply(across, down)
    union = tl.load(own + 6) + tl.load(areas + cell) - common
    iou = divide(common, tl.where((union < least_union) & (least_union > 0), least_union, union))
    return tl.where(iou == 0, 0.0, iou)


@triton.jit
def _is_ordinary(corners: tl.tensor, largest: tl.tensor) -> tl.tensor:
    size = tl.abs(tl.load(corners)) + tl.abs(tl.load(corners + 1))
    return size + tl.abs(tl.load(corners + 2)) + tl.abs(tl.load(corners + 3)) < largest


@triton.jit(do_not_specialize=["count", "classes"])
def totals_kernel(  # type: ignore[no-untyped-def]
    scores, predicted, totals, count, classes, largest,
    SOFT: tl.constexpr, CELLS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    """About each cell's cost if it has none of the classes, or NaN if its input is odd."""
    number = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    cell = tl.minimum(number, count - 1)
    sums, start = tl.zeros((CELLS, CLASSES), tl.float32), 0
    while start < classes:
        column = start + tl.arange(0, CLASSES)[None, :]
        score = tl.load(scores + cell[:, None] * classes + tl.minimum(column, classes - 1))
        absent, _, _ = class_terms(score, 0.0, SOFT)
        sums += tl.where(column < classes, absent, 0.0)
        start += CLASSES
    total = tl.sum(sums, 1)
    is_ordinary = (total < LARGEST_TOTAL) & _is_ordinary(predicted + cell * 4, largest)
    tl.store(totals + number, tl.where(is_ordinary, total, float("nan")), number < count)


@triton.jit(do_not_specialize=["anchors", "dropped", "needs_box"])
def near_kernel(  # type: ignore[no-untyped-def]
    images, boxes, priors, are_valid, marks, anchors, dropped, needs_box,
    SOFT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A cell's mark is 0 unless it is a candidate."""
    box = tl.program_id(0).to(tl.int64)
    image, start = tl.load(images + box), 0
    while (start < anchors) & (image >= 0):
        anchor = tl.minimum(start + tl.arange(0, BLOCK), anchors - 1).to(tl.int64)
        own, prior, cell = boxes + box * 7, priors + anchor * 4, image * anchors + anchor
        in_box, at_centre = _in_box_and_at_centre(own, prior, dropped, needs_box, SOFT)
        is_near = (in_box | at_centre) & (tl.load(are_valid + cell) != 0)
        tl.atomic_max(marks + cell, is_near.to(tl.int32), is_near, sem="relaxed")
        start += BLOCK


@triton.jit(do_not_specialize=["anchors", "most", "dropped"])
def ious_kernel(  # type: ignore[no-untyped-def]
    images, boxes, predicted, areas, marks, top_ious, facts, anchors, most, dropped, least_union,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Each lane keeps the best of its own anchors. When that is taken, all look for its next."""
    box = tl.program_id(0).to(tl.int64)
    image, own, lane = tl.load(images + box), boxes + box * 7, tl.arange(0, BLOCK).to(tl.int64)
    end = tl.where(image < 0, 0, anchors)
    best, near, start = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int32), 0
    while start < end:
        cell = image * anchors + tl.minimum(start + lane, end - 1)
        is_near = (tl.load(marks + cell) > 0) & (start + lane < end)
        iou = _iou(own, predicted, areas, cell, dropped, least_union)
        best = tl.maximum(best, tl.where(is_near & (iou > 0), key_of(iou, start + lane), 0))
        near += is_near.to(tl.int32)
        start += BLOCK
    total, place = 0.0, 0
    while (place < most) & (end > 0):
        top = tl.max(best, 0)
        value = tl.maximum((top >> 31) - 0x7F800001, 0).to(tl.int32).to(tl.float32, bitcast=True)
        tl.store(top_ious + box * most + place, value)
        rest, at = tl.zeros((BLOCK,), tl.int64), (~top & LOW_BITS) % BLOCK
        while (at < end) & (top > 0):
            anchor = at + lane * BLOCK
            cells = image * anchors + tl.minimum(anchor, end - 1)
            ious = _iou(own, predicted, areas, cells, dropped, least_union)
            counts = (tl.load(marks + cells) > 0) & (anchor < end) & (ious > 0)
            key = key_of(ious, anchor)
            rest = tl.maximum(rest, tl.where(counts & (key < top), key, 0))
            at += BLOCK * BLOCK
        best = tl.where(best == top, tl.max(rest, 0), best)
        total += value
        place += 1
    row, total = facts + box * FACTS, smaller(total, 1000.0)
    tl.store(row + IMAGE, image)
    tl.store(row + NEAR, tl.sum(near, 0))
    tl.store(row + LEAST_K, tl.maximum(multiply(total, 1 - SUM_SLACK).to(tl.int32), 1))
    tl.store(row + MOST_K, tl.maximum(multiply(total, 1 + SUM_SLACK).to(tl.int32), 1))


@triton.jit(do_not_specialize=["step", "anchors", "classes", "dropped", "needs_box"])
def sweep_kernel(  # type: ignore[no-untyped-def]
    images, labels, boxes, priors, predicted, areas, scores, totals, marks, box_limits, facts,
    ends, box_list, cell_list, iou_list, favour_list,
    step, anchors, classes, dropped, needs_box,
    least_union, iou_weight, eps, soft_radius, class_weight, penalty, slack, largest,
    SOFT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A mark above 1 is a cost's bits, inverted, so that the greatest is the cheapest."""
    box = tl.program_id(0).to(tl.int64)
    image, label, own = tl.load(images + box), tl.load(labels + box), boxes + box * 7
    is_odd = tl.zeros((BLOCK,), tl.int32) + ((label < 0) | (label >= classes)).to(tl.int32)
    is_odd |= (~(_is_ordinary(own, largest) & _is_ordinary(own + 2, largest))).to(tl.int32)
    label = tl.minimum(tl.maximum(label, 0), classes - 1)
    limit = tl.load(box_limits + box, step > LIMIT, other=0.0)
    cheapest, start, slot = tl.full((BLOCK,), INF, tl.float32), 0, 0
    if step == WRITE:
        slot = start_of(ends, box)
    while (start < anchors) & (image >= 0):
        number = start + tl.arange(0, BLOCK)
        anchor = tl.minimum(number, anchors - 1).to(tl.int64)
        cell, prior = image * anchors + anchor, priors + anchor * 4
        mark = tl.load(marks + cell)
        is_near = (mark > 0) & (number < anchors)
        iou = _iou(own, predicted, areas, cell, dropped, least_union)
        in_box, at_centre = _in_box_and_at_centre(own, prior, dropped, needs_box, SOFT)

        score = tl.load(scores + cell * classes + label, is_near, other=0.5)
        absent, present, size = class_terms(score, iou, SOFT)
        total, iou_cost = tl.load(totals + cell), multiply(-log(iou + eps), iou_weight)
        cost = multiply(total - absent + present, class_weight) + iou_cost
        size = multiply(total + size, class_weight) + tl.abs(iou_cost) + 1.0
        extra = 0.0 if SOFT else tl.where(in_box & at_centre, 0.0, penalty)
        if SOFT:
            across, down = tl.load(prior) - tl.load(own + 4), tl.load(prior + 1) - tl.load(own + 5)
            far = distance_cost(across, down, tl.load(prior + 2), soft_radius)
            cost, size = cost + far, size + far
        # Rounding keeps order, so the penalty needs no slack. With any, all that pay it would tie.
        low, high = cost - multiply(size, slack) + extra, cost + multiply(size, slack) + extra
        high = tl.where(high < HUGE, larger(high, 0.0), INF)
        is_odd |= (is_near & ~((low == low) & (iou >= 0) & (iou < INF))).to(tl.int32)

        cheapest = smaller(cheapest, tl.where(is_near, high, INF))
        is_listed = is_near & (low <= limit)
        if step == MARK:
            own_mark = high.to(tl.int32, bitcast=True) ^ LOW_BITS
            tl.atomic_max(marks + cell, own_mark, is_listed, sem="relaxed")
        if step >= COUNT:
            is_listed |= is_near & (low <= (mark ^ LOW_BITS).to(tl.float32, bitcast=True))
            count = tl.sum(is_listed.to(tl.int32), 0)
            if (step == WRITE) & (count > 0):
                place = slot + tl.cumsum(is_listed.to(tl.int32), 0) - 1
                tl.store(box_list + place, box + anchor * 0, is_listed)
                tl.store(cell_list + place, cell, is_listed)
                tl.store(iou_list + place, iou, is_listed)
                tl.store(favour_list + place, in_box & at_centre, is_listed)
            slot += count
        start += BLOCK
    if step == LIMIT:  # the k-th cheapest of the lanes' cheapest is no less than the box's k-th
        bits, wanted = cheapest.to(tl.int32, bitcast=True), tl.load(facts + box * FACTS + MOST_K)
        kth = wanted * 0 - 1
        while (wanted > 0) & (kth < 0x7F800000):
            kth = tl.min(tl.where(bits > kth, bits, 0x7F800000), 0)
            wanted -= tl.sum((bits == kth).to(tl.int32), 0)
        tl.store(box_limits + box, kth.to(tl.float32, bitcast=True))
    if step == COUNT:
        tl.store(facts + box * FACTS + LISTED, slot)
        tl.store(facts + box * FACTS + IS_ODD, (tl.max(is_odd, 0) > 0) & (image >= 0))


def _is_usual(facts: Any, rules: Rules, classes: int) -> bool:
    """Whether stock takes these boxes with no error, and would add up their costs as torch will."""
    image, near, least_k, most_k, listed, is_odd = facts[facts[:, IMAGE.value] >= 0].T
    boxes = np.bincount(image)[image]
    lacks_candidates = (least_k > near) & ((near > 0) | (not rules.is_soft))
    # A GPU adds up 64 classes or more in another order if there are under 16 pairs.
    is_in_doubt = (classes >= 64) & (near * boxes < 16) & (listed > least_k * (boxes == 1))
    is_unusual = (is_odd > 0) | lacks_candidates | is_in_doubt | (most_k > costs.LARGEST_K)
    return not is_unusual.any() and listed.sum(dtype=np.int64) <= limits.MOST


def _exact_ks(facts: Tensor, known: Any, top_ious: Tensor, rules: Rules) -> Tensor:
    """Where a sum is so near a whole number that its order counts, torch adds up that image."""
    image, near, least_k, most_k = known.T[:4]
    ks = facts[:, MOST_K.value].long()
    for unsure in np.unique(image[least_k != most_k]):
        first, last = np.flatnonzero(image == unsure)[[0, -1]]
        ious = top_ious[first : last + 1, : near[first]]
        ks[first : last + 1] = costs.dynamic_ks(ious, rules.has_boxes_first)
    return ks


def assign(batch: Batch, rules: Rules, scratch: int) -> Optional[Targets]:
    """None if the input has NaN, a huge number or a label out of range, or too few candidates."""
    if not (1 / limits.LARGEST < rules.eps < 1 and abs(rules.penalty) < limits.LARGEST):
        return None
    (count, anchors, classes), rows = batch.scores.shape, len(batch.labels)
    device, cell_count, dropped = batch.labels.device, count * anchors, _DROPPED[rules.rounding]
    boxes = torch.cat([batch.corners, batch.centres, batch.areas[:, None]], 1)
    images, labels, priors = map(aligned, (batch.images, batch.labels, batch.priors))
    predicted, areas = aligned(batch.predicted), aligned(batch.predicted_areas)
    scores = aligned(batch.scores.float())
    totals, marks = boxes.new_empty(cell_count), labels.new_zeros(cell_count, dtype=torch.int32)
    top_ious, box_limits = boxes.new_empty((rows, rules.most)), boxes.new_empty(rows)
    facts = marks.new_empty((rows, FACTS.value))
    largest = min(limits.LARGEST, torch.finfo(rules.rounding).max / 2)
    # Well above the estimates' error. More would only list more pairs, and change no result.
    slack = max(2.0**-10, 4 * torch.finfo(batch.scores.dtype).eps)
    geometry, kind = (dropped, int(rules.needs_box)), {"SOFT": rules.is_soft}

    def for_each_box(kernel: object, *args: object, **constants: object) -> None:
        launch(kernel, rows, device, images, *args, **constants, BLOCK=BLOCK, num_warps=WARPS)

    def sweep(step: Any, ends: Tensor, room: int = 0) -> "list[Tensor]":
        kinds = torch.int64, torch.int32, torch.float32, torch.bool
        lists = [labels.new_empty(room, dtype=dtype) for dtype in kinds]
        tensors = labels, boxes, priors, predicted, areas, scores, totals, marks, box_limits, facts
        weights = rules.iou_weight, rules.eps, rules.soft_radius, rules.class_weight, rules.penalty
        numbers = map(float, (rules.least_union, *weights, slack, largest))
        sizes = step.value, anchors, classes, *geometry
        for_each_box(sweep_kernel, *tensors, ends, *lists, *sizes, *numbers, **kind)
        return lists

    arguments = scores, predicted, totals, cell_count, classes, largest
    programs = triton.cdiv(cell_count, CELLS)
    launch(totals_kernel, programs, device, *arguments, **kind, CELLS=CELLS, CLASSES=CLASSES)
    is_valid = aligned(batch.is_valid)
    for_each_box(near_kernel, boxes, priors, is_valid, marks, anchors, *geometry, **kind)
    options = anchors, rules.most, dropped, float(rules.least_union)
    for_each_box(ious_kernel, boxes, predicted, areas, marks, top_ious, facts, *options)
    for step in (LIMIT, MARK, COUNT):
        sweep(step, labels.new_empty(0))
    ends = facts[:, LISTED.value].cumsum(0)
    known = facts.cpu().numpy()
    total = int(known[:, LISTED.value].sum(dtype=np.int64))
    if not (total and _is_usual(known, rules, classes)):
        return None

    box, cells, ious, is_favoured = sweep(WRITE, ends, total)
    merits = -costs.cost(batch, rules, scratch, box, cells.long(), ious, is_favoured)
    claims = Claims((count, anchors), ends, cells)
    claims.claim(merits, merits, _exact_ks(facts, known, top_ious, rules))
    claims.settle(ious)
    return claims.targets(aligned(batch.corners), labels, classes)

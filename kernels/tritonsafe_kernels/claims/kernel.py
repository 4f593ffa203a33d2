"""Those steps in Triton, on a list of pairs. They take three launches, and no host sync.

The list is in the order of its boxes, and `ends` is their running total. It names each pair's
cell, inverted if the box may not claim it. A program takes one box.

Each cell has three words of `state`: its claims, its best pair, and what has won it. The first is
one more than the number of the pair that claims it, or above all if several do.

This compiles from Triton 2.1.
"""

from typing import Optional, Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.claims.fallback import Targets
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.memory import unfilled
from tritonsafe_kernels.rounding import divide, larger, multiply

#: The pairs or cells that a program takes at a time. Not tuned on a GPU.
BLOCK = 128

LOW_BITS, ABOVE_ALL = tl.constexpr(2**31 - 1), tl.constexpr(2**63 - 1)


@triton.jit
def key_of(value: tl.tensor, place: tl.tensor) -> tl.tensor:
    """A positive int64 that is greater for a greater value, and then for an earlier place."""
    bits = value.to(tl.int32, bitcast=True)
    rank = tl.where(bits < 0, -(bits & LOW_BITS), bits).to(tl.int64) + 0x7F800001
    return (rank << 31) | (place ^ LOW_BITS).to(tl.int64)


@triton.jit
def start_of(ends: tl.tensor, box: tl.tensor) -> tl.tensor:
    return tl.where(box > 0, tl.load(ends + tl.maximum(box - 1, 0)), 0).to(tl.int32)


@triton.jit
def _read(
    cells: tl.tensor, state: tl.tensor, pair: tl.tensor, end: tl.tensor, WON: tl.constexpr
) -> tl.tensor:
    """Each pair's state, and whether it has won its cell, or else whether it may claim that."""
    cell = tl.load(cells + pair, pair < end, other=-1)
    words, counts = state + tl.where(cell < 0, ~cell, cell).to(tl.int64) * 3, cell >= 0
    if WON:
        claims, best = tl.load(words), tl.load(words + 1)
        winner = tl.where(claims == ABOVE_ALL, ~best & LOW_BITS, claims - 1)
        counts = winner == pair
    return words, counts & (pair < end)


@triton.jit
def _kth_key(
    cells: tl.tensor, values: tl.tensor, state: tl.tensor, start: tl.tensor, end: tl.tensor,
    k: tl.tensor, WON: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """It reads the box's pairs once for each place. One that does not count has the value 0."""
    last, place = start.to(tl.int64) * 0 + ABOVE_ALL, 0
    while place < k:
        best, at = tl.zeros((BLOCK,), tl.int64), start
        while at < end:
            pair = at + tl.arange(0, BLOCK)
            _, counts = _read(cells, state, pair, end, WON)
            key = key_of(tl.load(values + pair, counts, other=0.0), pair)
            best = tl.where((pair < end) & (key < last) & (key > best), key, best)
            at += BLOCK
        last = tl.max(best, 0)
        place += 1
    return last


@triton.jit(do_not_specialize=["k"])
def top_claims_kernel(  # type: ignore[no-untyped-def]
    ends, cells, merits, rivalries, state, ks, k, least, BLOCK: tl.constexpr
):
    box = tl.program_id(0)
    at, end = start_of(ends, box), tl.load(ends + box).to(tl.int32)
    if ks is not None:
        k = tl.load(ks + box).to(tl.int32)
    last = _kth_key(cells, merits, state, at, end, k, False, BLOCK)
    if least is not None:
        first = _kth_key(cells, merits, state, at, end, k * 0 + 1, False, BLOCK)
        last = tl.where(first > key_of(least, at * 0), last, ABOVE_ALL)
    while at < end:
        pair = at + tl.arange(0, BLOCK)
        words, may_claim = _read(cells, state, pair, end, False)
        is_top = may_claim & (key_of(tl.load(merits + pair, may_claim, other=0.0), pair) >= last)
        earlier = tl.atomic_max(words, pair.to(tl.int64) + 1, is_top, sem="relaxed")
        tl.atomic_max(words, ABOVE_ALL, is_top & (earlier > 0), sem="relaxed")
        rivalry = key_of(tl.load(rivalries + pair, pair < end, other=0.0), pair)
        tl.atomic_max(words + 1, rivalry, pair < end, sem="relaxed")
        at += BLOCK


@triton.jit(do_not_specialize=["second_k"])
def settle_kernel(  # type: ignore[no-untyped-def]
    ends, cells, metrics, ious, state, second_k, eps, DIVIDES_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """With no `metrics`, a cell's weight is its IoU."""
    box = tl.program_id(0)
    start, end = start_of(ends, box), tl.load(ends + box).to(tl.int32)
    if metrics is not None:
        last = _kth_key(cells, metrics, state, start, end, second_k, True, BLOCK)
        last = tl.where(second_k > 0, last, 0)
        top_metrics, top_ious = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        at = start
        while at < end:
            pairs = at + tl.arange(0, BLOCK)
            _, kept = _read(cells, state, pairs, end, True)
            kept &= key_of(tl.load(metrics + pairs, kept, other=0.0), pairs) >= last
            top_metrics = larger(top_metrics, tl.load(metrics + pairs, kept, other=0.0))
            top_ious = larger(top_ious, tl.load(ious + pairs, kept, other=0.0))
            at += BLOCK
        best_metric, best_iou = greatest(top_metrics) + eps, greatest(top_ious)
    while start < end:
        pair = start + tl.arange(0, BLOCK)
        words, has_won = _read(cells, state, pair, end, True)
        if metrics is None:
            weight = tl.load(ious + pair, has_won, other=0.0)
        else:
            metric = tl.load(metrics + pair, has_won, other=0.0)
            has_won &= key_of(metric, pair) >= last
            if DIVIDES_FIRST:
                weight = multiply(divide(metric, best_metric), best_iou)
            else:
                weight = divide(multiply(metric, best_iou), best_metric)
        bits = weight.to(tl.uint32, bitcast=True).to(tl.int64)
        tl.store(words + 2, (box + 1).to(tl.int64) << 32 | bits, has_won)
        start += BLOCK


@triton.jit
def greatest(values: tl.tensor) -> tl.tensor:
    """Of numbers that are not negative, by their bits, since Triton 2.1 flushes subnormal ones."""
    return tl.max(values.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["count", "anchors", "per_image", "classes", "background"])
def targets_kernel(  # type: ignore[no-untyped-def]
    state, boxes, box_labels, numbers, is_foreground, labels, corners, weights,
    count, anchors, per_image, classes, background, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A padded batch has `per_image` boxes, and gives the background its image's first."""
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = cell < count
    won = tl.load(state + cell * 3 + 2, live, other=0)
    first = (cell.to(tl.int32) // anchors).to(tl.int64) * per_image
    box, has_box = tl.where(won > 0, (won >> 32) - 1, first), live & (won + per_image > 0)
    label = tl.load(box_labels + box, has_box, other=0)
    tl.store(numbers + cell, box - first, live)
    tl.store(is_foreground + cell, won > 0, live)
    tl.store(labels + cell, tl.where((won > 0) | (background < 0), label, background), live)
    for column in tl.static_range(COLUMNS):
        value = tl.load(boxes + box * COLUMNS + column, has_box, other=0.0)
        tl.store(corners + cell * COLUMNS + column, value, live)
    place = tl.where(classes > 0, cell * classes + label, cell)
    tl.store(weights + place, won.to(tl.int32).to(tl.float32, bitcast=True), won > 0)


class Claims:
    """A list of pairs, for a batch of `(images, anchors)`."""

    def __init__(self, shape: Tuple[int, int], ends: Tensor, cells: Tensor) -> None:
        self.shape, self.ends, self.cells = shape, ends, cells
        self.state = ends.new_zeros((*shape, 3))

    def _for_each_box(self, kernel: object, *args: object, **constants: object) -> None:
        lists = self.ends, self.cells
        launch(kernel, len(self.ends), self.ends.device, *lists, *args, **constants, BLOCK=BLOCK)

    def claim(
        self, merits: Tensor, rivalries: Tensor, k: "int | Tensor", least: Optional[float] = None
    ) -> None:
        """A box claims its `k` pairs of most merit, unless none has more than `least`."""
        counts = (k, 0) if isinstance(k, Tensor) else (None, k)
        self._for_each_box(top_claims_kernel, merits, rivalries, self.state, *counts, least)

    def settle(
        self,
        ious: Tensor,
        metrics: Optional[Tensor] = None,
        second_k: int = 0,
        eps: float = 0.0,
        divides_first: bool = False,
    ) -> None:
        """A cell with several claims goes to its pair of most rivalry."""
        arguments = metrics, ious, self.state, second_k, eps
        self._for_each_box(settle_kernel, *arguments, DIVIDES_FIRST=divides_first)

    def targets(
        self, boxes: Tensor, labels: Tensor, background: int, per_image: int = 0, classes: int = 0
    ) -> Targets:
        shape, count, columns = self.shape, self.shape[0] * self.shape[1], boxes.shape[-1]
        found = Targets(
            box=unfilled(shape, torch.int64, boxes),
            is_foreground=unfilled(shape, torch.bool, boxes),
            labels=unfilled(shape, torch.int64, boxes),
            corners=unfilled((*shape, columns), torch.float32, boxes),
            weights=boxes.new_zeros((*shape, classes) if classes else shape),
        )
        sizes = count, shape[1], per_image, classes, background
        arguments = self.state, boxes, labels, *found, *sizes
        programs = triton.cdiv(count, BLOCK)
        launch(targets_kernel, programs, boxes.device, *arguments, COLUMNS=columns, BLOCK=BLOCK)
        return found

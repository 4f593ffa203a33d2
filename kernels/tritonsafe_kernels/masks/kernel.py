"""Both ops in Triton, for masks with any strides.

For the overlaps, 64 pixels are packed to a word, and the bits that two words share are counted.

For the runs, each thread walks down one column. A first pass counts the runs that start there, and
a second writes their positions. Only those, and a count for each mask, cross to the host.
"""

from typing import Iterator, Optional

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.layout import as_words, magnitude
from tritonsafe_kernels.masks.fallback import Overlaps, no_overlaps
from tritonsafe_kernels.masks.run_lengths import Encoded, Starts, encoded, groups

#: The words that a program packs, or the columns that it walks: one for each thread of four warps.
BLOCK = 128

#: A program compares this many masks of each side, `WORDS` at a time, so that each word that it
#: loads serves 16 pairs. It does so `STEPS` times before it adds to the result. Not tuned on a GPU.
MASKS, WORDS, STEPS = 16, 8, 64

_STRIDES = ["mask_step", "row_step", "column_step"]


@triton.jit
def _bits_in(word: tl.tensor) -> tl.tensor:
    """The compiler turns this into one instruction, which the interpreter lacks."""
    word = word.to(tl.uint64, bitcast=True)
    word -= (word >> 1) & 0x5555555555555555
    word = (word & 0x3333333333333333) + ((word >> 2) & 0x3333333333333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((word * 0x0101010101010101) >> 56).to(tl.int32)


@triton.jit(do_not_specialize=[*_STRIDES, "width", "first", "pixels", "blocks"])
def pack_kernel(  # type: ignore[no-untyped-def]
    masks, packed, areas, mask_step, row_step, column_step, width, first, pixels, blocks,
    MAGNITUDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Pack `pixels` of each mask, from the `first` on. A word's pixels are `BLOCK` apart."""
    program, lane = tl.program_id(0), tl.arange(0, BLOCK)
    mask = (program // blocks).to(tl.int64)
    pixel = ((program % blocks).to(tl.int64) * (64 * BLOCK)).to(tl.int32) + lane
    word = tl.zeros((BLOCK,), tl.int64)
    for _ in range(64):
        place = first + tl.minimum(pixel, pixels - 1)
        row, column = (place // width).to(tl.int64), (place % width).to(tl.int64)
        offset = mask * mask_step + row * row_step + column * column_step
        is_set = (tl.load(masks + offset) & MAGNITUDE) != 0
        word = word << 1 | (is_set & (pixel < pixels)).to(tl.int64)
        pixel += BLOCK
    tl.store(packed + program.to(tl.int64) * BLOCK + lane, word)
    area = tl.sum(_bits_in(word))
    if area > 0:
        tl.atomic_add(areas + mask, area.to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["rows", "columns", "blocks"])
def shared_kernel(  # type: ignore[no-untyped-def]
    a, b, shared, rows, columns, blocks,
    BLOCK: tl.constexpr, MASKS: tl.constexpr, WORDS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Add to `(rows, columns)` counts the bits that `a` and `b` share, in `blocks` of words."""
    words = blocks.to(tl.int64) * BLOCK
    spans, tiles_across = tl.cdiv(words, WORDS * STEPS), tl.cdiv(columns, MASKS)
    tile, start = tl.program_id(0) // spans, tl.program_id(0) % spans * (WORDS * STEPS)
    row = (tile // tiles_across).to(tl.int64) * MASKS + tl.arange(0, MASKS)
    column = (tile % tiles_across).to(tl.int64) * MASKS + tl.arange(0, MASKS)
    own_a = a + tl.minimum(row, rows - 1)[:, None, None] * words
    own_b = b + tl.minimum(column, columns - 1)[None, :, None] * words
    bits = tl.zeros((MASKS, MASKS, WORDS), tl.int32)
    for step in range(start, tl.minimum(start + WORDS * STEPS, words), WORDS):
        word = step + tl.arange(0, WORDS)[None, None, :]
        bits += _bits_in(tl.load(own_a + word) & tl.load(own_b + word))
    count = tl.sum(bits, 2)
    live = (row < rows)[:, None] & (column < columns)[None, :] & (count > 0)
    place = shared + row[:, None] * columns + column[None, :]
    tl.atomic_add(place, count.to(tl.int64), live, sem="relaxed")


def overlaps(a: Tensor, b: Tensor, scratch: int) -> Overlaps:
    result, pixels = no_overlaps(a, b), a[0].numel()
    blocks_that_fit = max(1, scratch // (8 * BLOCK * (len(a) + len(b))))
    step = min(blocks_that_fit * 64 * BLOCK, 2**30)  # a pixel's number stays within 32 bits
    for first in range(0, pixels, step):
        count = min(step, pixels - first)
        packed_a = _pack(a, result.area_a, first, count)
        packed_b = _pack(b, result.area_b, first, count)
        blocks = packed_a.shape[1]
        tiles = triton.cdiv(len(a), MASKS) * triton.cdiv(len(b), MASKS)
        launch(
            shared_kernel, tiles * triton.cdiv(blocks * BLOCK, WORDS * STEPS), a.device,
            packed_a, packed_b, result.shared, len(a), len(b), blocks,
            BLOCK=BLOCK, MASKS=MASKS, WORDS=WORDS, STEPS=STEPS,
        )  # fmt: skip
        del packed_a, packed_b
    return result


def _pack(masks: Tensor, areas: Tensor, first: int, pixels: int) -> Tensor:
    """`(masks, blocks, BLOCK)` words for that range of pixels, whose count is added to `areas`."""
    blocks = triton.cdiv(pixels, 64 * BLOCK)
    packed = masks.new_empty((len(masks), blocks, BLOCK), dtype=torch.int64)
    launch(
        pack_kernel, len(masks) * blocks, masks.device,
        as_words(masks), packed, areas, *masks.stride(), masks.shape[2], first, pixels, blocks,
        MAGNITUDE=magnitude(masks.dtype), BLOCK=BLOCK,
    )  # fmt: skip
    return packed


@triton.jit(do_not_specialize=[*_STRIDES, "height", "width", "first_mask", "first_run"])
def runs_kernel(  # type: ignore[no-untyped-def]
    masks, ends, positions, mask_step, row_step, column_step, height, width, first_mask, first_run,
    MAGNITUDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With no `positions`, count each column's runs into `ends[1:]`. Else `ends` has their sums."""
    blocks = (width - 1) // BLOCK + 1
    mask = (tl.program_id(0) // blocks).to(tl.int64) + first_mask
    column = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = column < width
    own_end = ends + mask * width + column + 1
    slot = tl.zeros((BLOCK,), tl.int64)
    if positions is not None:
        slot = tl.load(own_end - 1, live, other=0)
        live &= tl.load(own_end, live, other=0) > slot  # a blank column is not read again

    pixel = masks + mask * mask_step + column * column_step
    last_before = pixel - column_step + (height - 1).to(tl.int64) * row_step
    was_set = (tl.load(last_before, live & (column > 0), other=0) & MAGNITUDE) != 0
    for row in range(height):
        is_set = (tl.load(pixel, live, other=0) & MAGNITUDE) != 0
        starts = is_set != was_set
        if positions is not None:
            tl.store(positions + (slot - first_run), (column * height + row).to(tl.int32), starts)
        slot += starts.to(tl.int64)
        was_set = is_set
        pixel += row_step
    if positions is None:
        tl.store(own_end, slot, live)


def encode(masks: Tensor, compressed: bool, scratch: int) -> Encoded:
    step = max(1, scratch // (16 * masks.shape[2]))  # half of it is for the columns' counts
    pieces = (piece for some in masks.split(step) for piece in _pieces(some, scratch))
    return encoded(pieces, masks.shape[1:], compressed)


def _pieces(masks: Tensor, scratch: int) -> Iterator[Starts]:
    """Each has as many masks as have room for their runs."""
    count, height, width = masks.shape
    ends = masks.new_zeros(count * width + 1, dtype=torch.int64)

    def walk(first: int, end: int, positions: Optional[Tensor], first_run: int) -> None:
        launch(
            runs_kernel, (end - first) * triton.cdiv(width, BLOCK), masks.device,
            as_words(masks), ends, positions, *masks.stride(), height, width, first, first_run,
            MAGNITUDE=magnitude(masks.dtype), BLOCK=BLOCK,
        )  # fmt: skip

    walk(0, count, None, 0)
    before = ends.cumsum_(0)[::width].cpu().numpy()  # the runs before each mask, and then all
    for first, end in groups(before, scratch // 16):  # a run takes 4 bytes on each side
        positions = masks.new_empty(int(before[end] - before[first]), dtype=torch.int32)
        if len(positions):
            walk(first, end, positions, int(before[first]))
        yield Starts(positions.cpu().numpy(), np.diff(before[first : end + 1]))

"""Padding and packing in Triton: one launch, in which each output byte is written once.

Each input fills one region of the output: of the padded shape for `stack`, and of its own shape for
`pack`. A table has a row for each: its first program, the region's offset and length, the input's
address, then the region's sizes, the input's sizes and the input's strides.
"""

import math
from typing import List, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.addressing import MOVE_BLOCK, words
from tritonsafe_kernels.autograd import differentiable
from tritonsafe_kernels.layout import as_words, device_table, launching_on, widest_lanes
from tritonsafe_kernels.memory import allocate
from tritonsafe_kernels.stack.fallback import padded


@triton.jit(do_not_specialize=["rows"])
def join_kernel(
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.int64,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The table starts with the two words of the padding value."""
    WIDTH: tl.constexpr = 4 + 3 * RANK
    program = tl.program_id(0).to(tl.int64)
    low = tl.zeros((), tl.int64)
    high = rows.to(tl.int64)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + 2 + middle * WIDTH) <= program
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + 2 + low * WIDTH

    unit = (program - tl.load(row)) * BLOCK + tl.arange(0, BLOCK)
    live = unit < tl.load(row + 2)
    inside = live
    rest = unit
    offset = tl.zeros_like(unit)
    for axis in tl.static_range(RANK - 1, -1, -1):
        coordinate = rest
        if axis > 0:
            room = tl.load(row + 4 + axis)
            rest = rest // room
            coordinate -= rest * room
        inside &= coordinate < tl.load(row + 4 + RANK + axis)
        offset += coordinate * tl.load(row + 4 + 2 * RANK + axis)

    source = tl.multiple_of(tl.load(row + 3).to(out.dtype), ALIGNMENT)
    value = tl.load(source + words(offset, LANES), inside[:, None])
    target = words(tl.load(row + 1) + unit, LANES)
    padding = tl.where(target % 2 == 0, tl.load(table), tl.load(table + 1)).to(value.dtype)
    tl.store(out + target, tl.where(inside[:, None], value, padding), live[:, None])


def _join(
    tensors: Sequence[Tensor], rooms: Sequence[Sequence[int]], out: Tensor, padding_value: complex
) -> Tensor:
    """Fill `out` with one region of shape `rooms[i]` for each of `tensors`."""
    if out.numel() == 0:
        return out
    target = as_words(out)
    word = target.element_size()
    pair = [2] if out.dtype == torch.complex128 else []
    # Only a lazily conjugated or negated tensor needs more than its address and layout.
    tensors = [x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x for x in tensors]
    layouts = []
    for x, room in zip(tensors, rooms):
        if 0 not in room:
            strides = [2 * step for step in x.stride()] + [1] if pair else list(x.stride())
            layouts.append((x.data_ptr(), [*room, *pair], [*x.shape, *pair], strides))

    # Fold trailing axes that are whole and contiguous in every input, such as the 4 of a box.
    def foldable(room: List[int], sizes: List[int], strides: List[int]) -> bool:
        return sizes[-1] == room[-1] and (strides[-2] == sizes[-1] * strides[-1] or 0 in sizes)

    while len(layouts[0][1]) > 1 and all(foldable(*layout[1:]) for layout in layouts):
        for _, room, sizes, strides in layouts:
            room[-2:], sizes[-2:] = [room[-2] * room[-1]], [sizes[-2] * sizes[-1]]
            del strides[-2]

    lanes = widest_lanes(word)
    for address, room, sizes, strides in layouts:
        lanes = math.gcd(lanes, room[-1])
        if 0 not in sizes:
            runs = (address // word, sizes[-1], *strides[:-1]) if strides[-1] == 1 else (1,)
            lanes = widest_lanes(word, lanes, *runs)

    padding = as_words(torch.empty(2, dtype=out.dtype).fill_(padding_value))
    table, programs, start = padding.flatten()[:2].tolist(), 0, 0
    for address, room, sizes, strides in layouts:
        room[-1] //= lanes
        sizes[-1] //= lanes
        units = math.prod(room)
        table += (programs, start, units, address, *room, *sizes)
        table += (*(step // lanes for step in strides[:-1]), strides[-1])
        programs += -(-units // MOVE_BLOCK)
        start += units
    with launching_on(out.device):
        join_kernel[(programs,)](
            *(target, device_table(table, out.device), len(layouts)),
            *(len(layouts[0][1]), lanes, lanes * word, MOVE_BLOCK),
        )
    return out


def stack(tensors: Sequence[Tensor], shape: Sequence[int], padding_value: complex) -> Tensor:
    """Pad each tensor to `shape`, and stack them."""

    def forward() -> Tensor:
        out = allocate((len(tensors), *shape), tensors[0].dtype, tensors[0].device)
        if not shape:
            return _join([x[None] for x in tensors], [(1,)] * len(tensors), out, padding_value)
        return _join(tensors, [shape] * len(tensors), out, padding_value)

    return padded(forward, tensors)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first axis."""
    shapes = [x.shape for x in tensors]
    lengths = [shape[0] for shape in shapes]

    def forward() -> Tensor:
        out = allocate((sum(lengths), *shapes[0][1:]), tensors[0].dtype, tensors[0].device)
        return _join(tensors, shapes, out, 0)

    return differentiable(forward, lambda grad: grad.split(lengths), tensors)

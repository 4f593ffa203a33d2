"""Padding and packing in Triton: one launch, in which each output byte is written once.

Each input fills one region of the output: of the padded shape for `stack`, and of its own shape for
`pack`. A table has a row for each: its first program, whether it moves in units of 16 bytes or of
one word, the region's offset and length in those units, and the input's address; then for each
axis, last first, the region's size, the input's size and the input's stride.

Nothing that depends on a shape is a compile-time constant, so a new image size compiles nothing.
"""

import math
from typing import List, NamedTuple, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.addressing import MOVE_BLOCK, divide, words
from tritonsafe_kernels.autograd import differentiable
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.layout import VECTOR_BYTES, as_words, device_table
from tritonsafe_kernels.memory import allocate
from tritonsafe_kernels.stack.fallback import padded


@triton.jit
def _move(
    out: tl.tensor,
    target: tl.tensor,
    source: tl.tensor,
    offset: tl.tensor,
    live: tl.tensor,
    inside: tl.tensor,
    padding: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    value = tl.load(source + words(offset, LANES), inside[:, None])
    word = words(target, LANES)
    filler = tl.where(word % 2 == 0, tl.load(padding), tl.load(padding + 1)).to(value.dtype)
    tl.store(out + word, tl.where(inside[:, None], value, filler), live[:, None])


@triton.jit(do_not_specialize=["rows", "rank"])
def join_kernel(
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.int32,
    rank: tl.int32,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The table starts with the two words of the padding value."""
    width = 5 + 3 * rank.to(tl.int64)
    program = tl.program_id(0).to(tl.int64)
    low = tl.zeros((), tl.int64)
    high = rows.to(tl.int64)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + 2 + middle * width) <= program
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + 2 + low * width

    start, local = (program - tl.load(row)) * BLOCK, tl.arange(0, BLOCK)
    unit = start + local
    live = unit < tl.load(row + 3)
    inside = live
    offset = tl.zeros_like(unit)
    axis = tl.full((), 5, tl.int64)
    while axis < width - 3:
        coordinate, start, local = divide(start, local, tl.load(row + axis), BLOCK)
        inside &= coordinate < tl.load(row + axis + 1)
        offset += coordinate * tl.load(row + axis + 2)
        axis += 3
    inside &= start + local < tl.load(row + axis + 1)
    offset += (start + local) * tl.load(row + axis + 2)

    target = tl.load(row + 2) + unit
    if tl.load(row + 1) != 0:
        aligned = tl.multiple_of(tl.load(row + 4).to(out.dtype), 16)
        _move(out, target, aligned, offset, live, inside, table, LANES)
    else:
        _move(out, target, tl.load(row + 4).to(out.dtype), offset, live, inside, table, 1)


class _Region(NamedTuple):
    address: int
    room: List[int]
    sizes: List[int]
    strides: List[int]

    def is_foldable(self) -> bool:
        """Whether the last axis is whole and follows on from itself, like the 4 of a box."""
        follows = self.strides[-2] == self.sizes[-1] * self.strides[-1] or 0 in self.sizes
        return self.sizes[-1] == self.room[-1] and follows

    def fold(self) -> None:
        self.room[-2:] = [self.room[-2] * self.room[-1]]
        self.sizes[-2:] = [self.sizes[-2] * self.sizes[-1]]
        del self.strides[-2]


def _region(x: Tensor, room: Sequence[int]) -> _Region:
    address = x.data_ptr() if x.numel() else 0
    if x.dtype == torch.complex128:
        return _Region(address, [*room, 2], [*x.shape, 2], [*(2 * s for s in x.stride()), 1])
    return _Region(address, list(room), list(x.shape), list(x.stride()))


def _join(
    tensors: Sequence[Tensor], rooms: Sequence[Sequence[int]], out: Tensor, padding_value: complex
) -> Tensor:
    """Fill `out` with one region of shape `rooms[i]` for each of `tensors`."""
    if out.numel() == 0:
        return out
    target = as_words(out)
    widest = VECTOR_BYTES // target.element_size()
    # Only a lazily conjugated or negated tensor needs more than its address and layout.
    tensors = [x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x for x in tensors]
    regions = [_region(x, room) for x, room in zip(tensors, rooms) if 0 not in room]
    while len(regions[0].room) > 1 and all(map(_Region.is_foldable, regions)):
        for region in regions:
            region.fold()

    padding = as_words(torch.empty(2, dtype=out.dtype, device="cpu").fill_(padding_value))
    table, programs, start = padding.flatten()[:2].tolist(), 0, 0
    for address, room, sizes, strides in regions:
        runs = (start, room[-1], sizes[-1], *strides[:-1])
        is_wide = strides[-1] == 1 and not (address % VECTOR_BYTES or any(n % widest for n in runs))
        lanes = widest if is_wide else 1
        units = math.prod(room) // lanes
        table += (programs, is_wide, start // lanes, units, address)
        table += (room[-1] // lanes, sizes[-1] // lanes, strides[-1])
        for axis in range(len(room) - 2, -1, -1):
            table += (room[axis], sizes[axis], strides[axis] // lanes)
        programs += -(-units // MOVE_BLOCK)
        start += units * lanes
    arguments = target, device_table(table, out.device), len(regions), len(room)
    launch(join_kernel, programs, out.device, *arguments, LANES=widest, BLOCK=MOVE_BLOCK)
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

"""The device's side of strided addressing. Every offset is 64 bits wide."""

import triton
import triton.language as tl

#: Units per program for the kernels that move data: four per thread at the default four warps,
#: so that each thread has several loads in flight. Not tuned on a GPU.
MOVE_BLOCK = 512


@triton.jit
def positions(BLOCK: tl.constexpr) -> tl.tensor:
    """This program's share of a flat range."""
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def divide(start: tl.tensor, local: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """`(start + local) % size`, and the quotient as a new `start` and `local`.

    `start` is one 64-bit number and `local` is below `BLOCK`. A GPU has no 64-bit divide, so this
    does one for the program, and only 32-bit ones for each element.
    """
    first = start % size
    short = tl.minimum(size, BLOCK).to(tl.int32)
    until_wrap = tl.minimum(size - first, BLOCK).to(tl.int32)
    carry = (local + (short - until_wrap)) // short
    return first + local - carry.to(tl.int64) * size, start // size, carry


@triton.jit
def locate(table: tl.tensor, RANK: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The offsets of this program's `positions` in the three operands of a `layout.Walk`."""
    start, local = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    first = tl.zeros((BLOCK,), tl.int64)
    second = tl.zeros((BLOCK,), tl.int64)
    index = tl.zeros((BLOCK,), tl.int64)
    for axis in tl.static_range(RANK - 1, -1, -1):
        coordinate = start + local
        if axis > 0:
            coordinate, start, local = divide(start, local, tl.load(table + axis), BLOCK)
        first += coordinate * tl.load(table + RANK + axis)
        second += coordinate * tl.load(table + 2 * RANK + axis)
        index += coordinate * tl.load(table + 3 * RANK + axis)
    return first, second, index


@triton.jit
def words(unit: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The word offsets of units, in a form that lets the compiler use one wide access for each."""
    return unit[:, None] * LANES + tl.arange(0, LANES)[None, :]

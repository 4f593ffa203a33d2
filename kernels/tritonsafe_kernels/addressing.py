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
def locate(unit: tl.tensor, table: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """The offsets of `unit` in the three operands of a `layout.Walk`."""
    first = tl.zeros_like(unit)
    second = tl.zeros_like(unit)
    index = tl.zeros_like(unit)
    for axis in tl.static_range(RANK - 1, -1, -1):
        coordinate = unit
        if axis > 0:
            size = tl.load(table + axis)
            unit = unit // size
            coordinate -= unit * size
        first += coordinate * tl.load(table + RANK + axis)
        second += coordinate * tl.load(table + 2 * RANK + axis)
        index += coordinate * tl.load(table + 3 * RANK + axis)
    return first, second, index


@triton.jit
def words(unit: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The word offsets of units, in a form that lets the compiler use one wide access for each."""
    return unit[:, None] * LANES + tl.arange(0, LANES)[None, :]

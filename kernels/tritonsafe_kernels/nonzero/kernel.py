"""`nonzero` and `masked_select` in Triton.

One pass counts the hits in each block and packs them into bits. After a scan of the counts, whose
total is the only value that the host waits for, a second pass reads the bits and writes the result.
"""

from typing import NamedTuple, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.addressing import divide, locate, positions, words
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.layout import Walk, as_words, device_table, magnitude, plan_walk
from tritonsafe_kernels.memory import allocate
from tritonsafe_kernels.nonzero.fallback import count, selection

#: Elements per program. At two warps, each thread reads a bool mask 16 bytes at a time on AMD too;
#: work on 64-bit coordinates needs eight warps to stay in registers. Not tuned on a GPU.
BLOCK = 2048


@triton.jit
def _test(
    x: tl.tensor,
    table: tl.tensor,
    size: tl.tensor,
    RANK: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Which of this program's elements are nonzero. A `RANK` of 0 means contiguous."""
    position = positions(BLOCK)
    live = position < size
    if RANK > 0:
        offset, _, _ = locate(table, RANK, BLOCK)
        value = tl.load(x + offset, live, other=0)
        if PAIRS:
            value |= tl.load(x + offset + 1, live, other=0)
    elif tl.program_id(0) < size // BLOCK:
        # A mask of unknown length would force narrow loads, so only the last block has one.
        value = tl.load(x + position)
    else:
        value = tl.load(x + position, live, other=0)
    return (value & MAGNITUDE) != 0


@triton.jit(do_not_specialize=["size"])
def count_kernel(
    x: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    bits: tl.tensor,
    size: tl.int64,
    RANK: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    hit = _test(x, table, size, RANK, MAGNITUDE, PAIRS, BLOCK).to(tl.int32)
    found = tl.sum(hit)
    tl.store(counts + tl.program_id(0), found)
    if bits is not None:  # noqa: SIM102 (the outer test is resolved at compile time)
        if found > 0:
            packed = tl.sum(tl.reshape(hit, (BLOCK // 16, 16)) << tl.arange(0, 16)[None, :], 1)
            tl.store(bits + positions(BLOCK // 16), packed.to(tl.int16))


@triton.jit(do_not_specialize=["size", "total"])
def emit_kernel(
    x: tl.tensor,
    table: tl.tensor,
    ends: tl.tensor,
    bits: tl.tensor,
    size: tl.int64,
    out: tl.tensor,
    total: tl.int64,
    values: tl.tensor,
    out_table: tl.tensor,
    RANK: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    PAIRS: tl.constexpr,
    OUT_RANK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each hit's element of `values`, or else its coordinates."""
    block = tl.program_id(0)
    start = tl.where(block > 0, tl.load(ends + tl.maximum(block - 1, 0)), 0)
    if tl.load(ends + block) > start:
        if bits is None:
            hit = _test(x, table, size, RANK, MAGNITUDE, PAIRS, BLOCK).to(tl.int32)
        else:
            packed = tl.load(bits + positions(BLOCK // 16)).to(tl.int32)
            hit = tl.reshape((packed[:, None] >> tl.arange(0, 16)[None, :]) & 1, (BLOCK,))
        slot = start + (tl.cumsum(hit, 0) - 1)
        live = hit != 0
        if values is None:
            outer, local = block.to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
            for axis in tl.static_range(OUT_RANK - 1, 0, -1):
                coordinate, outer, local = divide(outer, local, tl.load(out_table + axis), BLOCK)
                tl.store(out + total.to(tl.int64) * axis + slot, coordinate, live)
            tl.store(out + slot, outer + local, live)
        else:
            offset, _, _ = locate(out_table, OUT_RANK, BLOCK)
            value = tl.load(values + words(offset, LANES), live[:, None])
            tl.store(out + words(slot, LANES), value, live[:, None])


class _Scan(NamedTuple):
    """The outcome of the first pass."""

    x: Tensor
    table: Optional[Tensor]
    ends: Tensor
    bits: Optional[Tensor]
    size: int
    rank: int
    magnitude: int
    pairs: bool
    total: int


def _scan(x: Tensor, scratch: int) -> _Scan:
    size, source, pairs = x.numel(), as_words(x), x.dtype == torch.complex128
    table, rank = None, 0
    if pairs or not source.is_contiguous():
        table, rank, _, _ = _walk_elements(x, source.stride()[: x.dim()])
    blocks = triton.cdiv(size, BLOCK)
    counts = torch.empty(blocks, dtype=torch.int64, device=x.device)
    bits = None
    if blocks * (BLOCK // 8 + 8) <= scratch:  # otherwise the second pass reads x again
        bits = torch.empty(blocks * BLOCK // 16, dtype=torch.int16, device=x.device)
    launch(
        count_kernel,
        blocks,
        x.device,
        source,
        table,
        counts,
        bits,
        size,
        RANK=rank,
        MAGNITUDE=magnitude(x.dtype),
        PAIRS=pairs,
        BLOCK=BLOCK,
        num_warps=8 if rank else 2,
    )
    ends = counts.cumsum_(0)
    return _Scan(source, table, ends, bits, size, rank, magnitude(x.dtype), pairs, int(ends[-1]))


def _walk_elements(x: Tensor, strides: "tuple[int, ...]") -> Walk:
    return plan_walk(x.shape, 1, x.device, strides, step=1)  # a step of 1 keeps units of one word


def _emit(
    scan: _Scan, out: Tensor, values: Optional[Tensor], table: Optional[Tensor], rank: int
) -> None:
    launch(
        emit_kernel,
        len(scan.ends),
        out.device,
        scan.x,
        scan.table,
        scan.ends,
        scan.bits,
        scan.size,
        out,
        scan.total,
        values,
        table,
        RANK=scan.rank,
        MAGNITUDE=scan.magnitude,
        PAIRS=scan.pairs,
        OUT_RANK=rank,
        LANES=1 if values is None else out.numel() // scan.total,
        BLOCK=BLOCK,
        num_warps=8,
    )


def _fail_early(x: Tensor, columns: int, dtype: torch.dtype, scratch: int) -> None:
    """A broadcast input can be larger than any memory, and would take long to scan."""
    if x.numel() > 2**32 and 0 in x.stride():
        allocate((count(x, scratch), columns), dtype, x.device)


def nonzero(x: Tensor, scratch: int) -> Tensor:
    """`torch.nonzero(x)`, column-major like torch's."""
    if x.numel() == 0 or x.dim() == 0:
        return torch.nonzero(x)
    _fail_early(x, x.dim(), torch.int64, scratch)
    shape = device_table(x.shape, x.device) if x.dim() > 1 else None
    scan = _scan(x, scratch)
    out = allocate((x.dim(), scan.total), torch.int64, x.device)
    if scan.total:
        _emit(scan, out, None, shape, x.dim())
    return out.t()


def masked_select(x: Tensor, mask: Tensor, scratch: int) -> Tensor:
    """`torch.masked_select` for arguments of one shape."""
    if x.numel() == 0:
        return torch.masked_select(x, mask)
    _fail_early(mask, 1, x.dtype, scratch)

    def forward() -> Tensor:
        values = as_words(x)
        lanes = values.numel() // x.numel()
        walk = _walk_elements(x, tuple(step // lanes for step in values.stride()[: x.dim()]))
        scan = _scan(mask, scratch)
        out = allocate((scan.total,), x.dtype, x.device)
        if scan.total:
            _emit(scan, as_words(out), values, walk.table, walk.rank)
        return out

    return selection(forward, x, mask, scratch)

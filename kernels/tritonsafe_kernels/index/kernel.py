"""Indexing in Triton.

All four ops come down to one address: a strided position, plus an index value times a step. `x`
may be in pinned host memory, from which a GPU then reads only the elements asked for.
"""

import functools
import math
from typing import List, NamedTuple, Optional, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.addressing import MOVE_BLOCK, locate, positions, words
from tritonsafe_kernels.autograd import differentiable
from tritonsafe_kernels.index.keys import advanced_key, check_range, indexed_position, result_shape
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.layout import as_words, plan_walk
from tritonsafe_kernels.memory import allocate


@triton.jit(do_not_specialize=["units", "step", "limit"])
def gather_kernel(
    x: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    faults: tl.tensor,
    table: tl.tensor,
    units: tl.int64,
    step: tl.int64,
    limit: tl.int64,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `faults`, an index outside `[0, limit)` is flagged there and not followed."""
    unit = positions(BLOCK)
    live = unit < units
    base, _, where = locate(table, RANK, BLOCK)
    chosen = tl.load(index + where, live, other=0).to(tl.int64)
    if faults is not None:
        stray = live & ((chosen < 0) | (chosen >= limit))
        if tl.max(stray.to(tl.int32)) > 0:
            tl.atomic_max(faults, 1, sem="relaxed")
        live &= ~stray
    value = tl.load(x + words(base + chosen * step, LANES), live[:, None])
    tl.store(out + words(unit, LANES), value, live[:, None])


@triton.jit(do_not_specialize=["units", "step"])
def put_kernel(
    x: tl.tensor,
    index: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    units: tl.int64,
    step: tl.int64,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    unit = positions(BLOCK)
    live = unit < units
    base, source, where = locate(table, RANK, BLOCK)
    chosen = tl.load(index + where, live, other=0).to(tl.int64)
    value = tl.load(values + words(source, LANES), live[:, None])
    tl.store(x + words(base + chosen * step, LANES), value, live[:, None])


class _Access(NamedTuple):
    """Element `p` of the result is word `p . strides + chosen[p] * step` of `x`."""

    x: Tensor  # as words
    chosen: Tensor  # with the result's shape
    strides: List[int]
    step: int

    def index_strides(self) -> List[int]:
        """`strides` also covers the word axis of complex128, along which the index is constant."""
        return [*self.chosen.stride(), 0][: len(self.strides)]


def _along(x: Tensor, dim: int, index: Tensor) -> _Access:
    source = as_words(x)
    strides = list(source.stride())
    step, strides[dim] = strides[dim], 0
    return _Access(source, index, strides, step)


def _advanced(x: Tensor, axes: Sequence[int], indices: Sequence[Tensor]) -> _Access:
    source = as_words(x)
    step = functools.reduce(math.gcd, (source.stride(axis) for axis in axes)) or 1
    offsets = functools.reduce(
        torch.add,
        (
            index.remainder(max(x.shape[axis], 1)) * (source.stride(axis) // step)
            for axis, index in zip(axes, indices)
        ),
    )
    at, sizes = indexed_position(axes), result_shape(x, axes, indices)
    strides = [source.stride(axis) for axis in range(source.dim()) if axis not in axes]
    strides[at:at] = [0] * offsets.dim()
    trailing = len(sizes) - at - offsets.dim()
    return _Access(source, offsets[(..., *[None] * trailing)].expand(sizes), strides, step)


def _read(access: _Access, dtype: torch.dtype, limit: Optional[int] = None) -> Optional[Tensor]:
    """The result, or None if an index is outside `[0, limit)`."""
    device = access.chosen.device
    out = allocate(access.chosen.shape, dtype, device)
    if out.numel() == 0:
        return out
    target = as_words(out)
    walk = plan_walk(
        target.shape,
        target.element_size(),
        device,
        access.strides,
        index=access.index_strides(),
        step=access.step,
    )
    faults = None if limit is None else torch.zeros(1, dtype=torch.int32, device=device)
    launch(
        gather_kernel,
        triton.cdiv(walk.units, MOVE_BLOCK),
        device,
        access.x,
        access.chosen,
        target,
        faults,
        walk.table,
        walk.units,
        access.step // walk.lanes,
        limit or 0,
        RANK=walk.rank,
        LANES=walk.lanes,
        BLOCK=MOVE_BLOCK,
    )
    # Waiting for the flag also keeps pinned memory alive for as long as the kernel reads it.
    return None if faults is not None and int(faults) else out


def _read_along(x: Tensor, dim: int, index: Tensor, spread: Tensor) -> Tensor:
    out = _read(_along(x, dim, spread), x.dtype, x.shape[dim])
    if out is None or out.numel() == 0:
        check_range(index, dim, x.shape[dim], wraps=False)
    assert out is not None
    return out


def gather(x: Tensor, dim: int, index: Tensor, device: torch.device) -> Tensor:
    index, shape, home = index.to(device), x.shape, x.device

    def backward(grad: Tensor, index: Tensor) -> List[Tensor]:
        grad = grad.to(home)
        return [grad.new_zeros(shape).scatter_add(dim, index.to(home, torch.int64), grad)]

    return differentiable(lambda: _read_along(x, dim, index, index), backward, [x], [index])


def index_select(x: Tensor, dim: int, index: Tensor, device: torch.device) -> Tensor:
    index, shape, home = index.to(device), x.shape, x.device
    sizes = [*shape[:dim], len(index), *shape[dim + 1 :]]
    spread = index[(..., *[None] * (x.dim() - dim - 1))].expand(sizes)

    def backward(grad: Tensor, index: Tensor) -> List[Tensor]:
        grad = grad.to(home)
        return [grad.new_zeros(shape).index_add(dim, index.to(home), grad)]

    return differentiable(lambda: _read_along(x, dim, index, spread), backward, [x], [index])


def index(x: Tensor, axes: Sequence[int], indices: Sequence[Tensor]) -> Tensor:
    shape = x.shape

    def forward() -> Tensor:
        out = _read(_advanced(x, axes, indices), x.dtype)
        assert out is not None
        return out

    def backward(grad: Tensor, *indices: Tensor) -> List[Tensor]:
        key = [None if isinstance(item, slice) else item for item in advanced_key(axes, indices)]
        return [torch.ops.aten.index_put(grad.new_zeros(shape), key, grad, True)]

    return differentiable(forward, backward, [x], indices)


def index_put_(x: Tensor, axes: Sequence[int], indices: Sequence[Tensor], value: Tensor) -> Tensor:
    """As in torch, which value a repeated index ends up with is not defined."""
    access = _advanced(x, axes, indices)
    value = value.expand(access.chosen.shape)

    def forward() -> Tensor:
        if value.numel():
            source = as_words(value)
            walk = plan_walk(
                source.shape,
                source.element_size(),
                x.device,
                access.strides,
                source.stride(),
                index=access.index_strides(),
                step=access.step,
            )
            launch(
                put_kernel,
                triton.cdiv(walk.units, MOVE_BLOCK),
                x.device,
                access.x,
                access.chosen,
                source,
                walk.table,
                walk.units,
                access.step // walk.lanes,
                RANK=walk.rank,
                LANES=walk.lanes,
                BLOCK=MOVE_BLOCK,
            )
        return x

    def backward(grad: Tensor, *indices: Tensor) -> List[Tensor]:
        key = advanced_key(axes, indices)
        kept = grad.clone()
        kept[key] = 0
        return [kept, grad[key]]

    return differentiable(forward, backward, [x, value], indices, in_place=True)

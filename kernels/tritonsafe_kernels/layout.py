"""The host's side of strided addressing: dtypes as words, merged axes, and device tables."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_MAGNITUDE = {
    torch.float16: 2**15 - 1,
    torch.bfloat16: 2**15 - 1,
    torch.float32: 2**31 - 1,
    torch.float64: 2**63 - 1,
    torch.complex64: (2**31 - 1) * (2**32 + 1),
    torch.complex128: 2**63 - 1,
}

NUMPY_TYPES = {
    torch.bool: "|b1",
    torch.uint8: "|u1",
    torch.int8: "|i1",
    torch.int16: "=i2",
    torch.int32: "=i4",
    torch.int64: "=i8",
    torch.float16: "=f2",
    torch.float32: "=f4",
    torch.float64: "=f8",
}

#: The widest load or store that one GPU thread can make.
VECTOR_BYTES = 16


def as_words(x: Tensor) -> Tensor:
    """`x`'s bits as integers, so that one kernel moves every dtype.

    complex128 has no integer of its size, and gains a last axis of two.
    """
    x = x.detach().resolve_conj().resolve_neg()
    if x.dtype == torch.complex128:
        x = torch.view_as_real(x)
    return x.view(_WORDS[x.element_size()])


def magnitude(dtype: torch.dtype) -> int:
    """The bits of which any makes a word nonzero: all but the signs, so -0.0 does not count."""
    return _MAGNITUDE.get(dtype, -1)


def as_array(x: Tensor) -> NDArray[Any]:
    """A CPU tensor's memory. After `x.numpy()`, `x` could never be resized again."""
    interface = {
        "version": 3,
        "shape": tuple(x.shape),
        "strides": tuple(step * x.element_size() for step in x.stride()),
        "typestr": NUMPY_TYPES[x.dtype],
        "data": (x.data_ptr(), 0),
    }
    if x.numel() == 0:  # it may have no address
        return np.empty(x.shape, NUMPY_TYPES[x.dtype])
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x))


def span(x: Tensor) -> int:
    """The number of elements from `x`'s first address to its last."""
    return 1 + sum(max(size - 1, 0) * step for size, step in zip(x.shape, x.stride()))


def empty_with_same_layout(x: Tensor) -> Tensor:
    """An uninitialised tensor with `x`'s shape, strides and alignment."""
    offset = x.data_ptr() % VECTOR_BYTES // x.element_size()
    return x.new_empty(offset + span(x)).as_strided(x.shape, x.stride(), offset)


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[list[int]]:
    """`[shape, *strides]` with the fewest axes that visit the same addresses in the same order."""
    axes: list[list[int]] = []
    for size, *steps in zip(shape, *strides):
        if size == 1:
            continue
        if axes and all(outer == size * step for outer, step in zip(axes[-1][1:], steps)):
            size *= axes.pop()[0]
        axes.append([size, *steps])
    return [list(column) for column in zip(*(axes or [[1] + [0] * len(strides)]))]


def device_table(values: Sequence[int], device: torch.device) -> Tensor:
    """Sizes and strides for a kernel to load.

    As arguments, Triton would specialise on them and compile again for a new image size. A copy
    from pageable memory is staged before the call returns, so it needs no synchronisation.
    """
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def widest_lanes(word_bytes: int, *multiples: int) -> int:
    """The most words per load, given word counts and word addresses that it has to divide."""
    lanes = VECTOR_BYTES // word_bytes
    for value in multiples:
        lanes = math.gcd(lanes, value)
    return lanes


class Walk(NamedTuple):
    """A row-major visit of a shape, in units of `lanes` consecutive words.

    `table` holds four rows of `rank` numbers: the sizes, the strides of two data operands in units,
    and the strides of an index. `addressing.locate` reads it.
    """

    table: Tensor
    rank: int
    units: int
    lanes: int


def plan_walk(
    shape: Sequence[int],
    word_bytes: int,
    device: torch.device,
    first: Sequence[int],
    second: Sequence[int] | None = None,
    index: Sequence[int] | None = None,
    step: int = 0,
) -> Walk:
    """Plan a visit with the given strides. `step` is what an index value is multiplied by."""
    sizes, a, b, c = merge_axes(shape, first, second or first, index or [0] * len(shape))
    lanes = 1
    if a[-1] == b[-1] == 1 and c[-1] == 0:
        lanes = widest_lanes(word_bytes, sizes[-1], step, *a[:-1], *b[:-1])
    sizes[-1] //= lanes
    a[:-1] = [stride // lanes for stride in a[:-1]]
    b[:-1] = [stride // lanes for stride in b[:-1]]
    return Walk(device_table(sizes + a + b + c, device), len(sizes), math.prod(sizes), lanes)

"""Searching sparse CPU masks: find the blocks that hold anything, and search only those.

torch's threads make the pass over memory. What is left is small, and NumPy's calls cost less.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tritonsafe_kernels.memory import allocate
from tritonsafe_kernels.nonzero.fallback import selection

#: Elements per block. `amax` runs at memory speed over rows of this length, and at a density of
#: 1e-4 only one block in forty is left to search.
_BLOCK = 256

_SAMPLED_BLOCKS = 64


def _array(x: Tensor, typestr: str) -> NDArray[Any]:
    """A contiguous tensor's memory. After `x.numpy()`, `x` could never be resized again."""
    interface = {"version": 3, "shape": (x.numel(),), "typestr": typestr, "data": (x.data_ptr(), 0)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x))


def _blocks(x: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """A contiguous mask's whole blocks, and what is left over."""
    flat = _array(x, "|b1")
    end = len(flat) // _BLOCK * _BLOCK
    return flat[:end].reshape(-1, _BLOCK), flat[end:]


def looks_sparse(x: Tensor) -> bool:
    """Whether a sample of the blocks of a contiguous mask is mostly empty."""
    blocks = _blocks(x)[0]
    sample = blocks[:: len(blocks) // _SAMPLED_BLOCKS | 1]
    return bool(3 * np.count_nonzero(sample.any(1)) <= len(sample))


def nonzero(x: Tensor, scratch: int) -> Tensor:
    """`torch.nonzero(x)` for a contiguous bool tensor of at least one axis."""
    blocks, rest = _blocks(x)
    occupied = np.flatnonzero(torch.from_numpy(blocks.view(np.uint8)).amax(1).numpy() != 0)
    parts, step = [], max(1, scratch // (_BLOCK * 32))
    for start in range(0, len(occupied), step):
        some = occupied[start : start + step].astype(np.int64, copy=False)
        block, within = np.divmod(np.flatnonzero(blocks.take(some, 0)), _BLOCK)
        parts.append(some[block] * _BLOCK + within)
    parts.append(np.flatnonzero(rest).astype(np.int64) + blocks.size)

    out = allocate((x.dim(), sum(map(len, parts))), torch.int64, x.device)
    if out.numel():
        rows = _array(out, "=i8").reshape(out.shape)
        np.concatenate(parts, out=rows[0])
        for axis in range(x.dim() - 1, 0, -1):
            np.divmod(rows[0], x.shape[axis], out=(rows[0], rows[axis]))
    return out.t()


def masked_select(x: Tensor, mask: Tensor, scratch: int) -> Tensor:
    """`torch.masked_select` for arguments of one shape, with a mask that `nonzero` takes."""
    return selection(lambda: x[nonzero(mask, scratch).unbind(1)], x, mask, scratch)

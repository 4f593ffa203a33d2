"""Searching sparse CPU masks: find the blocks that hold anything, and search only those.

torch's threads make the pass over memory. What is left is small, and NumPy's calls cost less.
"""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tritonsafe_kernels.layout import as_array
from tritonsafe_kernels.memory import allocate
from tritonsafe_kernels.nonzero.fallback import selection

#: Elements per block. `amax` runs at memory speed over rows of this length, and at a density of
#: 1e-4 only one block in forty is left to search.
_BLOCK = 256

_SAMPLED_BLOCKS = 64


def _blocks(x: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """A contiguous mask's whole blocks, and what is left over."""
    flat = as_array(x).reshape(-1)
    end = len(flat) // _BLOCK * _BLOCK
    return flat[:end].reshape(-1, _BLOCK), flat[end:]


def looks_sparse(x: Tensor) -> bool:
    """Whether a sample of the blocks of a contiguous mask is mostly empty."""
    blocks = _blocks(x)[0]
    sample = blocks[:: len(blocks) // _SAMPLED_BLOCKS | 1]
    return bool(3 * np.count_nonzero(sample.any(1)) <= len(sample))


def _search(mask: Tensor, scratch: int) -> tuple[int, Iterator[tuple[slice, NDArray[Any]]]]:
    """The number of hits, and their flat positions in pieces, each with its place in the result."""
    blocks, rest = _blocks(mask)
    occupied = np.flatnonzero(torch.from_numpy(blocks.view(np.uint8)).amax(1).numpy() != 0)
    # Per element at worst: a copy, six arrays of positions, and each coordinate twice.
    step = max(1, scratch // (_BLOCK * (64 + 16 * mask.dim())))
    groups = [occupied[start : start + step] for start in range(0, len(occupied), step)]
    count = np.count_nonzero(rest) + sum(np.count_nonzero(blocks.take(some, 0)) for some in groups)

    def pieces() -> Iterator[tuple[slice, NDArray[Any]]]:
        done = 0
        for some in groups:
            block, within = np.divmod(np.flatnonzero(blocks.take(some, 0)), _BLOCK)
            yield slice(done, done + len(block)), some[block] * _BLOCK + within
            done += len(block)
        if done < count:
            yield slice(done, None), np.flatnonzero(rest) + blocks.size

    return int(count), pieces()


def nonzero(x: Tensor, scratch: int) -> Tensor:
    """`torch.nonzero(x)` for a contiguous bool tensor of at least one axis."""
    count, pieces = _search(x, scratch)
    out = allocate((x.dim(), count), torch.int64, x.device)
    for place, positions in pieces:
        as_array(out)[:, place] = np.unravel_index(positions, x.shape)
    return out.t()


def masked_select(x: Tensor, mask: Tensor, scratch: int) -> Tensor:
    """`torch.masked_select` for arguments of one shape, with a mask that `nonzero` takes."""

    def forward() -> Tensor:
        count, pieces = _search(mask, scratch)
        out = allocate((count,), x.dtype, x.device)
        for place, positions in pieces:
            out[place] = x[tuple(map(torch.from_numpy, np.unravel_index(positions, x.shape)))]
        return out

    return selection(forward, x, mask, scratch)

"""`nonzero` for sparse CPU masks: find the blocks that hold anything, and search only those."""

from __future__ import annotations

import torch
from torch import Tensor

#: Elements per block. `amax` runs at memory speed over rows of this length, and at a density of
#: 1e-4 only one block in forty is left to search.
_BLOCK = 256

_SAMPLED_BLOCKS = 64


def _blocks(flat: Tensor) -> Tensor:
    return flat[: len(flat) // _BLOCK * _BLOCK].view(-1, _BLOCK)


def looks_sparse(x: Tensor) -> bool:
    """Whether a sample of the blocks of a contiguous mask is mostly empty."""
    blocks = _blocks(x.view(-1).view(torch.uint8))
    sample = blocks[:: len(blocks) // _SAMPLED_BLOCKS | 1]
    return 3 * int(torch.count_nonzero(sample.amax(1))) <= len(sample)


def nonzero(x: Tensor, scratch: int) -> Tensor:
    """`torch.nonzero(x)` for a contiguous bool tensor of at least one axis."""
    flat = x.view(-1).view(torch.uint8)
    blocks = _blocks(flat)
    occupied = torch.nonzero(blocks.amax(1))[:, 0]
    parts = []
    for some in occupied.split(max(1, scratch // (_BLOCK * 32))):
        block, within = torch.nonzero(blocks.index_select(0, some), as_tuple=True)
        parts.append(some[block].mul_(_BLOCK).add_(within))
    parts.append(torch.nonzero(flat[blocks.numel() :])[:, 0].add_(blocks.numel()))

    out = torch.empty((x.dim(), sum(map(len, parts))), dtype=torch.int64, device=x.device)
    torch.cat(parts, out=out[0])
    for axis in range(x.dim() - 1, 0, -1):
        torch.remainder(out[0], x.shape[axis], out=out[axis])
        out[0].div_(x.shape[axis], rounding_mode="trunc")
    return out.t()

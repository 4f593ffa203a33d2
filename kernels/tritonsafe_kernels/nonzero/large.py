"""torch's own `nonzero` and `masked_select`, on the largest pieces that any GPU build can take.

Each piece costs one host sync, and there is no pass to count first.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tritonsafe_kernels.nonzero.fallback import coordinates, regions, selection

#: Before torch 2.6, CUDA builds refuse 2^31 elements, and misbehave somewhat below that.
PIECE = 2**30


def nonzero(x: Tensor) -> Tensor:
    """`torch.nonzero(x)`, column-major like torch's."""
    return torch.cat([coordinates(x, region).t() for region in regions(x.shape, PIECE)], 1).t()


def masked_select(x: Tensor, mask: Tensor, scratch: int) -> Tensor:
    """`torch.masked_select` for arguments of one shape."""

    def forward() -> Tensor:
        return torch.cat([x[region][mask[region]] for region in regions(x.shape, PIECE)])

    return selection(forward, x, mask, scratch)

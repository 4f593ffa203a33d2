"""`nonzero` and `masked_select` in torch, a piece at a time."""

from __future__ import annotations

import math
from typing import Callable, Iterator, Tuple

import torch
from torch import Tensor

from tritonsafe_kernels.autograd import differentiable
from tritonsafe_kernels.memory import allocate

#: The most elements that torch is given at once. Old CUDA builds refuse 2^31 and misbehave just
#: under it, so this stays far away.
MAX_PIECE = 2**27

Region = Tuple[slice, ...]


def regions(shape: torch.Size, limit: int) -> Iterator[Region]:
    """Cut a shape, in row-major order, into boxes of at most `limit` elements."""
    if math.prod(shape) <= limit:
        yield ()
        return
    rows = limit // math.prod(shape[1:])
    for start in range(0, shape[0], max(rows, 1)):
        if rows:
            yield (slice(start, start + rows),)
        else:
            for rest in regions(shape[1:], limit):
                yield (slice(start, start + 1), *rest)


def unexpanded(x: Tensor) -> Tensor:
    """`x` with each broadcast axis cut to one element."""
    return x[tuple(slice(0, 1) if step == 0 else slice(None) for step in x.stride())]


def _piece_size(x: Tensor, scratch: int) -> int:
    # Per element at worst: a contiguous copy, a flat index, and one coordinate for each axis.
    return max(1, min(MAX_PIECE, scratch // (x.element_size() + 8 * (x.dim() + 1))))


def count(x: Tensor, scratch: int) -> int:
    """The number of nonzero elements, reading a broadcast element once."""
    if x.numel() == 0:
        return 0
    core = unexpanded(x)
    pieces = (core[region] for region in regions(core.shape, _piece_size(x, scratch)))
    # In torch 2.1, bool() of a complex tensor looks at the real part alone.
    found = sum(torch.count_nonzero(p != 0 if x.is_complex() else p.bool()) for p in pieces)
    return int(found) * (x.numel() // core.numel())


def coordinates(x: Tensor, region: Region) -> Tensor:
    """Where in `x` the nonzero elements of one region are."""
    found = torch.nonzero(x[region])
    for axis, part in enumerate(region):
        if part.start:
            found[:, axis].add_(part.start)
    return found


def nonzero(x: Tensor, scratch: int) -> Tensor:
    """`torch.nonzero(x)`, column-major like torch's."""
    x = x.detach()
    limit = _piece_size(x, scratch)
    if x.numel() <= limit:
        return torch.nonzero(x)
    out = allocate((x.dim(), count(x, scratch)), torch.int64, x.device).t()
    done = 0
    for region in regions(x.shape, limit):
        if done == len(out):
            break
        found = coordinates(x, region)
        out[done : done + len(found)] = found
        done += len(found)
    return out


def _scatter_selected(grad: Tensor, mask: Tensor, scratch: int) -> Tensor:
    """The gradient of `masked_select`: `grad`'s values where `mask` is set, else zero."""
    out = grad.new_zeros(mask.shape)
    done = 0
    for region in regions(mask.shape, _piece_size(mask, scratch)):
        found = int(torch.count_nonzero(mask[region]))
        out[region].masked_scatter_(mask[region], grad[done : done + found])
        done += found
    return out


def selection(forward: Callable[[], Tensor], x: Tensor, mask: Tensor, scratch: int) -> Tensor:
    """Give a `masked_select` its gradient."""
    return differentiable(
        forward, lambda grad, mask: [_scatter_selected(grad, mask, scratch)], [x], [mask]
    )


def masked_select(x: Tensor, mask: Tensor, scratch: int) -> Tensor:
    """`torch.masked_select` for arguments of one shape."""
    limit = _piece_size(x, scratch)
    if x.numel() <= limit:
        differentiates = x.requires_grad and torch.is_grad_enabled()
        return torch.masked_select(x, mask) if differentiates else x[mask]

    def forward() -> Tensor:
        out = allocate((count(mask, scratch),), x.dtype, x.device)
        done = 0
        for region in regions(x.shape, limit):
            if done == len(out):
                break
            found = x[region][mask[region]]  # on a CPU, quicker than masked_select
            out[done : done + len(found)] = found
            done += len(found)
        return out

    return selection(forward, x, mask, scratch)

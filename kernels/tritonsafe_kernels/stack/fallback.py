"""Padding and packing in torch. The tensors share rank, dtype and device."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tritonsafe_kernels.autograd import differentiable
from tritonsafe_kernels.memory import allocate, is_sharing

#: Below this many elements per sample, one fill of everything is cheaper than a fill per margin.
_FILL_MARGINS_FROM = 2**16


def corner(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The part of a padded sample that holds its values."""
    for axis, (size, room) in enumerate(zip(shape, x.shape)):
        if size != room:
            x = x.narrow(axis, 0, size)
    return x


def padded(forward: Callable[[], Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """Give a padding op its gradient, which copying into slices would make quadratic."""
    shapes = [x.shape for x in tensors]
    return differentiable(forward, lambda grad: list(map(corner, grad.unbind(), shapes)), tensors)


def _join(join: Callable[..., Tensor], tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """`torch.stack` or `torch.cat`, for a result of `shape`, in shared memory if wanted."""
    if not is_sharing() or any(x.requires_grad for x in tensors):
        return join(tuple(tensors))
    return join(tuple(tensors), out=allocate(shape, tensors[0].dtype, tensors[0].device))


def stack(tensors: Sequence[Tensor], shape: Sequence[int], padding_value: complex) -> Tensor:
    """Pad each tensor to `shape`, and stack them."""
    shapes = {x.shape for x in tensors}
    if shapes == {tuple(shape)}:
        return _join(torch.stack, tensors, (len(tensors), *shape)).contiguous()
    # torch's loop is quicker, but pads only the first axis, with a float, in memory of its own.
    differs_in_rows = max(shapes) == tuple(shape) and len({own[1:] for own in shapes}) == 1
    is_a_float = not isinstance(padding_value, complex) and abs(padding_value) <= 2**24
    if differs_in_rows and is_a_float and not is_sharing():
        return padded(lambda: pad_sequence(list(tensors), True, padding_value.real), tensors)

    def forward() -> Tensor:
        out = allocate((len(tensors), *shape), tensors[0].dtype, tensors[0].device)
        fill_margins = math.prod(shape) >= _FILL_MARGINS_FROM
        if not fill_margins:
            out.fill_(padding_value)
        for room, x in zip(out.unbind(), tensors):
            for axis, size in enumerate(x.shape):
                if size != shape[axis]:
                    if fill_margins:
                        room.narrow(axis, size, shape[axis] - size).fill_(padding_value)
                    room = room.narrow(axis, 0, size)
            room.copy_(x)
        return out

    return padded(forward, tensors)


def traceable_stack(tensors: Sequence[Tensor], shape: Sequence[int], padding_value: Any) -> Tensor:
    """`stack` with no writes in place, for graph capture."""
    grown = []
    for x in tensors:
        margins = [m for size, room in zip(x.shape, shape) for m in (room - size, 0)]
        grown.append(torch.nn.functional.pad(x, margins[::-1], value=padding_value))
    return torch.stack(grown)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first axis."""
    if not is_sharing():
        return torch.cat(tuple(tensors))
    return _join(torch.cat, tensors, (sum(x.shape[0] for x in tensors), *tensors[0].shape[1:]))

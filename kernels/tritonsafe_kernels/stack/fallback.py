"""Padding and packing in torch. The tensors share rank, dtype and device."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tritonsafe_kernels.autograd import differentiable
from tritonsafe_kernels.memory import allocate, is_sharing

#: Below this many elements per sample, one fill of everything is cheaper than a fill per margin.
_FILL_MARGINS_FROM = 2**16

#: Up to this much padding for a sample, concatenating it is quicker than a copy for each sample.
_FILLER_ROWS, _FILLER_ELEMENTS = 256, 2048

#: Past this many elements, `cat` on a CPU costs ten times as much for each input. Joining groups
#: first avoids that, and repays its second copy from this many samples in a group.
_SERIAL_CAT, _LEAST_GROUP = 2**15 - 1, 16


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


@functools.lru_cache(maxsize=16)
def _fillers(row: tuple[int, ...], dtype: torch.dtype, padding_value: int) -> list[Tensor]:
    """Padding of 0, 1, 2... rows: views of one small tensor, which nothing writes to."""
    most = min(_FILLER_ROWS, _FILLER_ELEMENTS // math.prod(row))
    filler = torch.empty((most, *row), dtype=dtype, device="cpu").fill_(padding_value)
    return [filler[:count] for count in range(most + 1)]


def stack_rows(
    tensors: Sequence[Tensor], lengths: Sequence[int], row: tuple[int, ...], padding_value: int
) -> Tensor | None:
    """`stack` for CPU tensors of shapes `(lengths[i], *row)`, if torch's own loops can do it."""
    most, least, dtype = max(lengths), min(lengths), tensors[0].dtype
    fillers = _fillers(row, dtype, padding_value)
    is_small = most - least < len(fillers)
    if not (least and is_small) and any(x.dtype is not dtype for x in tensors):
        return None
    if is_small:
        parts = [*tensors, *tensors]
        parts[::2], parts[1::2] = tensors, [fillers[most - length] for length in lengths]
        step = 2 * (_SERIAL_CAT // max(1, most * math.prod(row)))
        if 2 * _LEAST_GROUP <= step < len(parts):
            parts = [torch.cat(parts[at : at + step]) for at in range(0, len(parts), step)]
        return torch.cat(parts).view(len(tensors), most, *row)
    # pad_sequence takes its padding as a float, and copies from any device.
    if abs(padding_value) > 2**24 or any(x.requires_grad or x.get_device() >= 0 for x in tensors):
        return None
    return pad_sequence(list(tensors), True, padding_value)


def stack_equal(tensors: Sequence[Tensor]) -> Tensor:
    """`stack` when there is nothing to pad."""
    if not is_sharing() or any(x.requires_grad for x in tensors):
        return torch.stack(tuple(tensors))
    shape = (len(tensors), *tensors[0].shape)
    return torch.stack(tuple(tensors), out=allocate(shape, tensors[0].dtype, tensors[0].device))


def stack(tensors: Sequence[Tensor], shape: Sequence[int], padding_value: complex) -> Tensor:
    """Pad each tensor to `shape`, and stack them."""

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
    if not is_sharing() or any(x.requires_grad for x in tensors):
        return torch.cat(tuple(tensors))
    shape = (sum(x.shape[0] for x in tensors), *tensors[0].shape[1:])
    return torch.cat(tuple(tensors), out=allocate(shape, tensors[0].dtype, tensors[0].device))

"""`stack` and `pack`."""

from __future__ import annotations

import functools
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, kernel
from tritonsafe._dispatch.modes import is_capturing
from tritonsafe._dispatch.registry import Op
from tritonsafe._ops import samples, thresholds
from tritonsafe._ops.arguments import as_integer, require_tensor
from tritonsafe_kernels.stack import fallback


class Padded(NamedTuple):
    """Tensors padded at the end of each axis and stacked.

    Attributes:
        data: `(batch, *largest shape)`.
        sizes: `(batch, rank)` int64: each tensor's own shape. It is made on the CPU, so reading it
            needs no host sync.
    """

    data: Tensor
    sizes: Tensor

    @property
    def mask(self) -> Tensor:
        """A bool tensor like `data` that is True at values and False at padding."""
        data, sizes = self.data, self.sizes.to(self.data.device)
        mask = torch.ones(len(data), dtype=torch.bool, device=data.device)
        for axis, room in enumerate(data.shape[1:]):
            inside = torch.arange(room, device=data.device) < sizes[:, axis, None]
            mask = mask[..., None] & inside.view(len(data), *[1] * axis, room)
        return mask

    def unbind(self) -> tuple[Tensor, ...]:
        """The original tensors, as views of `data`."""
        return tuple(map(fallback.corner, self.data.unbind(), self.sizes.tolist()))


class Packed(NamedTuple):
    """Tensors concatenated along their first axis.

    Attributes:
        data: `(total rows, ...)`.
        offsets: `(batch + 1,)` int64: tensor `i` is `data[offsets[i]:offsets[i + 1]]`. It is made
            on the CPU, so reading it needs no host sync.
    """

    data: Tensor
    offsets: Tensor

    @property
    def batch_index(self) -> Tensor:
        """For each row of `data`, on its device, the number of the tensor that it came from."""
        return torch.repeat_interleave(self.offsets.diff()).to(self.data.device)

    def unbind(self) -> tuple[Tensor, ...]:
        """The original tensors, as views of `data`."""
        return tuple(self.data.split(self.offsets.diff().tolist()))


def _ragged(device: torch.device) -> list[Tensor]:
    return _parts(samples.values(200, 4, device=device))


def _stack_samples(device: torch.device) -> Iterator[Arguments]:
    yield _ragged(device), (197, 4), -1
    yield [x.t() for x in _ragged(device)], (5, 200), 0


def _parts(x: Tensor) -> list[Tensor]:
    return [x[:5], x[:0], x[5:], x[::3]]


@samples.on_every_layout
def _stack_cases(x: Tensor) -> samples.Calls:
    parts = _parts(x)
    return lambda backend: stack(parts, backend=backend).data, lambda: pad_sequence(parts, True)


@samples.on_every_layout
def _pack_cases(x: Tensor) -> samples.Calls:
    parts = _parts(x)
    return lambda backend: pack(parts, backend=backend).data, lambda: torch.cat(parts)


STACK = Op(
    "stack",
    fallback.stack,
    kernel(
        launcher("stack", "stack"),
        is_worthwhile=lambda tensors, *_: len(tensors) >= thresholds.JOIN,
    ),
    samples=_stack_samples,
    cases=_stack_cases,
)

PACK = Op(
    "pack",
    fallback.pack,
    kernel(
        launcher("stack", "pack"),
        # torch.cat is a single launch already, unless an input is strided.
        is_worthwhile=lambda tensors: (
            len(tensors) >= thresholds.JOIN and not all(x.is_contiguous() for x in tensors)
        ),
    ),
    samples=lambda device: [(_ragged(device),)],
    cases=_pack_cases,
)


def common_form(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[tuple[int, ...]]]:
    """The tensors with one rank, dtype and device, and their shapes."""
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"tensors must be a list or tuple, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError("tensors must hold at least one tensor, got none")
    first = tensors[0]
    require_tensor("tensors[0]", first)
    dtype, device, rank = first.dtype, first.device, first.ndim
    for x in tensors[1:]:
        if not (
            isinstance(x, Tensor) and x.dtype is dtype and x.device == device and x.ndim == rank
        ):
            tensors = _convert_to_common_form(tensors)
            break
    return tensors, [tuple(x.shape) for x in tensors]


def _convert_to_common_form(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An empty tensor has no say in the dtype, and a bare `(0,)` none in the shape or device."""
    for number, x in enumerate(tensors):
        require_tensor(f"tensors[{number}]", x)
    shaped = [(i, x) for i, x in enumerate(tensors) if x.shape != (0,)] or [(0, tensors[0])]
    first, model = shaped[0]
    for number, x in shaped:
        if x.device != model.device or x.dim() != model.dim():
            raise ValueError(
                f"tensors must share a device and a rank, but tensors[{first}] has shape "
                f"{tuple(model.shape)} on {model.device} and tensors[{number}] has shape "
                f"{tuple(x.shape)} on {x.device}"
            )
    if model.dim() == 0 and len(shaped) < len(tensors):
        raise ValueError("tensors must share a rank, but some are scalars and some have shape (0,)")
    dtypes = [x.dtype for x in tensors if x.numel()] or [model.dtype]
    dtype = functools.reduce(torch.promote_types, dtypes)
    return [
        (x.reshape(0, *model.shape[1:]) if x.shape == (0,) else x).to(model.device, dtype)
        for x in tensors
    ]


def _require_padding(value: Any, dtype: torch.dtype) -> None:
    if not isinstance(value, (int, float, complex)):
        raise TypeError(f"padding_value must be a number, got {type(value).__name__}")
    if dtype.is_complex or (dtype.is_floating_point and not isinstance(value, complex)):
        return
    if dtype == torch.bool:
        low, high = 0, 1
    elif not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if isinstance(value, complex) or not low <= value <= high or value != int(value):
        raise ValueError(f"padding_value must be a value of {dtype}, got {value!r}")


def stack(
    tensors: Sequence[Tensor],
    *,
    padding_value: complex = 0,
    size_divisibility: int = 1,
    backend: str | None = None,
) -> Padded:
    """Stack tensors that differ in any axis, padding each at the end of every axis.

    Args:
        tensors: of one rank, on one device. An empty `(0,)` beside tensors of shape `(n, 4)` stands
            for `(0, 4)`. Dtypes are promoted as in torch, ignoring those of empty tensors.
        padding_value: it must be a value of the result's dtype.
        size_divisibility: the last two axes are rounded up to a multiple of this.
    """
    tensors, shapes = common_form(tensors)
    shape = [max(sizes) for sizes in zip(*shapes)]
    step = as_integer("size_divisibility", size_divisibility, least=1)
    shape[-2:] = [(size + step - 1) // step * step for size in shape[-2:]]
    _require_padding(padding_value, tensors[0].dtype)
    if is_capturing():
        data = fallback.traceable_stack(tensors, shape, padding_value)
    else:
        data = STACK(backend, tensors[0].device, tensors, shape, padding_value)
    sizes = [size for own in shapes for size in own]
    return Padded(data, _on_the_cpu(sizes, (len(shapes), len(shape))))


def pack(tensors: Sequence[Tensor], *, backend: str | None = None) -> Packed:
    """Concatenate tensors that differ in their first axis only, and keep where each starts.

    Empty tensors and mixed dtypes are treated as in `stack`.
    """
    tensors, shapes = common_form(tensors)
    if not shapes[0]:
        raise ValueError("tensors must have at least one axis, got scalars")
    rows = [shape[1:] for shape in shapes]
    if rows.count(rows[0]) != len(rows):
        number = next(number for number, row in enumerate(rows) if row != rows[0])
        raise ValueError(
            f"tensors may differ in their first axis only, but tensors[0] has shape "
            f"{shapes[0]} and tensors[{number}] has shape {shapes[number]}"
        )
    offsets = [0]
    for shape in shapes:
        offsets.append(offsets[-1] + shape[0])
    data = (
        torch.cat(tuple(tensors)) if is_capturing() else PACK(backend, tensors[0].device, tensors)
    )
    return Packed(data, _on_the_cpu(offsets, (len(offsets),)))


def _on_the_cpu(numbers: list[int], shape: tuple[int, ...]) -> Tensor:
    if is_capturing():
        return torch.tensor(numbers, dtype=torch.int64, device="cpu").view(shape)
    return torch.from_numpy(np.array(numbers, np.int64).reshape(shape))

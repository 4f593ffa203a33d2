"""`stack` and `pack`."""

from __future__ import annotations

import array
import functools
import itertools
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, kernel
from tritonsafe._dispatch.modes import is_capturing, is_plain
from tritonsafe._dispatch.registry import Op
from tritonsafe._ops import samples, thresholds
from tritonsafe._ops.arguments import as_integer, require_tensor
from tritonsafe_kernels.memory import is_sharing
from tritonsafe_kernels.stack import fallback

#: From this many tensors, reading every shape costs more than a guess that they are equal.
_GUESS_EQUAL_FROM = 8

_CPU = torch.device("cpu")


class Padded(NamedTuple):
    """Tensors padded at the end of each axis and stacked."""

    #: `(batch, *largest shape)`.
    data: Tensor
    #: `(batch, rank)` int64, made on the CPU: each tensor's own shape.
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
    """Tensors concatenated along their first axis."""

    #: `(total rows, ...)`.
    data: Tensor
    #: `(batch + 1,)` int64, made on the CPU: tensor `i` is `data[offsets[i]:offsets[i + 1]]`.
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


def _table(values: Iterable[int], *shape: int) -> Tensor:
    """Integers on the CPU. `torch.tensor` would take longer than a small stack does."""
    return torch.from_numpy(np.ndarray(shape, np.int64, array.array("q", values)))


def _offsets(values: Sequence[int]) -> Tensor:
    """As `_table`, for one axis that is never empty, which needs no NumPy array."""
    return torch.frombuffer(array.array("q", values), dtype=torch.int64)


def common_form(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[torch.Size]]:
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
    return tensors, [x.shape for x in tensors]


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

    The last two axes are rounded up to a multiple of `size_divisibility`. An empty `(0,)` beside
    tensors of shape `(n, 4)` stands for `(0, 4)`.
    """
    is_direct = not is_capturing() and STACK.allows_shortcut(backend)
    if is_direct and size_divisibility == 1 and (quick := _stack_quickly(tensors, padding_value)):
        return quick
    tensors, shapes = common_form(tensors)
    shape = [max(sizes) for sizes in zip(*shapes)]
    step = as_integer("size_divisibility", size_divisibility, least=1)
    shape[-2:] = [(size + step - 1) // step * step for size in shape[-2:]]
    _require_padding(padding_value, tensors[0].dtype)
    if is_capturing():
        data = fallback.traceable_stack(tensors, shape, padding_value)
        return Padded(data, torch.tensor(shapes, dtype=torch.int64, device=_CPU))
    data = STACK(backend, tensors[0].device, tensors, shape, padding_value)
    return Padded(data, _table(itertools.chain(*shapes), len(shapes), len(shape)))


def _stack_quickly(tensors: Sequence[Tensor], padding_value: Any) -> Padded | None:
    """The usual CPU batches, equal or ragged in their rows, in a few calls. None for any other."""
    if type(tensors) not in (list, tuple) or type(padding_value) is not int:
        return None
    try:
        first, count = tensors[0], len(tensors)
        if first.device != _CPU or not is_plain(first):
            return None
        if padding_value:
            _require_padding(padding_value, first.dtype)
        if count >= _GUESS_EQUAL_FROM and (equal := _stack_if_equal(tensors)):
            return equal
        shapes = [x.shape for x in tensors]
        rank, sizes = len(shapes[0]), [*itertools.chain(*shapes)]
        if shapes.count(shapes[0]) == count and first.numel():
            return Padded(fallback.stack_equal(tensors), _table(sizes, count, rank))
        row = tuple(sizes[1:rank])
        if len(sizes) != count * rank or 0 in row or is_sharing():
            return None
        for axis in range(1, rank):
            if sizes[axis::rank].count(sizes[axis]) != count:
                return None
        data = fallback.stack_rows(tensors, sizes[::rank], row, padding_value)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # the general path explains it
    return None if data is None else Padded(data, _table(sizes, count, rank))


def _stack_if_equal(tensors: Sequence[Tensor]) -> Padded | None:
    """If a few shapes agree, let `torch.stack` compare the rest, which it does far sooner."""
    count, shape = len(tensors), tensors[0].shape
    for x in tensors[:: -(count // 4)]:
        if x.shape != shape:
            return None
    if 0 in shape or is_sharing():  # a wrong guess would waste shared memory
        return None
    try:
        data = torch.stack(tensors)  # type: ignore[arg-type]
    except RuntimeError:
        return None
    return Padded(data, _table(array.array("q", shape) * count, count, len(shape)))


def pack(tensors: Sequence[Tensor], *, backend: str | None = None) -> Packed:
    """Concatenate tensors that differ in their first axis only, and keep where each starts.

    An empty `(0,)` beside tensors of shape `(n, 4)` stands for `(0, 4)`.
    """
    if not is_capturing() and PACK.allows_shortcut(backend) and (quick := _pack_quickly(tensors)):
        return quick
    tensors, shapes = common_form(tensors)
    if not shapes[0]:
        raise ValueError("tensors must have at least one axis, got scalars")
    for number, shape in enumerate(shapes):
        if shape[1:] != shapes[0][1:]:
            raise ValueError(
                f"tensors may differ in their first axis only, but tensors[0] has shape "
                f"{tuple(shapes[0])} and tensors[{number}] has shape {tuple(shape)}"
            )
    offsets = [0]
    for shape in shapes:
        offsets.append(offsets[-1] + shape[0])
    if is_capturing():
        return Packed(torch.cat(tuple(tensors)), torch.tensor(offsets, device=_CPU))
    return Packed(PACK(backend, tensors[0].device, tensors), _offsets(offsets))


def _pack_quickly(tensors: Sequence[Tensor]) -> Packed | None:
    """On a CPU, with no empty tensor, `torch.cat` makes every check."""
    if type(tensors) not in (list, tuple) or is_sharing():
        return None
    try:
        counts = [*map(Tensor.numel, tensors)]
        if 0 in counts or tensors[0].device != _CPU:
            return None
        data = torch.cat(tensors)  # type: ignore[arg-type]
    except (IndexError, RuntimeError, TypeError):  # the general path explains it
        return None
    row = counts[0] // tensors[0].shape[0]
    offsets = [end // row for end in itertools.accumulate(counts, initial=0)]
    return Packed(data, _offsets(offsets))

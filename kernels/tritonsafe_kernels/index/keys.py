"""Reading the key of `x[key]`."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from tritonsafe_kernels.errors import reraise_interruption
from tritonsafe_kernels.layout import span


def tensors_in(key: Any) -> Iterator[Tensor]:
    if isinstance(key, Tensor):
        yield key
    elif isinstance(key, (tuple, list)):
        for item in key:
            yield from tensors_in(item)


def moved(key: Any, device: torch.device) -> Any:
    """`key` with its tensors on `device`."""
    if isinstance(key, Tensor):
        return key if key.device == device else key.to(device)
    if isinstance(key, tuple):
        return tuple(moved(item, device) for item in key)
    if isinstance(key, list):
        return [moved(item, device) for item in key]
    return key


def out_of_range(value: int, axis: int, size: int) -> IndexError:
    return IndexError(f"index {value} is out of bounds for dimension {axis} with size {size}")


def check_range(index: Tensor, axis: int, size: int, wraps: bool) -> None:
    """Raise IndexError where a GPU would hit an assert that ends the CUDA context."""
    if index.numel():
        for value in torch.stack([index.min(), index.max()]).tolist():
            if not (-size if wraps else 0) <= value < size:
                raise out_of_range(value, axis, size)


class Parts(NamedTuple):
    """`x[key]` is `x[basic]`, which is a view, indexed along `axes` by integer `indices`."""

    basic: tuple[Any, ...]
    axes: list[int]
    indices: list[Tensor]


def _items(key: Any) -> Sequence[Any]:
    if isinstance(key, tuple):
        return key
    # torch reads a short list as a tuple, unless it holds plain numbers only.
    nested = (Tensor, np.ndarray, list, tuple, slice, type(None), type(...))
    if isinstance(key, list) and len(key) < 32 and any(isinstance(item, nested) for item in key):
        return key
    return (key,)


def _as_tensor(item: Any) -> Any:
    """Lists, arrays and bools as tensors, and integer scalars as ints."""
    if isinstance(item, (list, tuple, range, np.ndarray, bool, np.bool_)):
        is_list = not isinstance(item, np.ndarray)
        item = torch.as_tensor(item)
        if is_list and item.dtype not in (torch.bool, torch.uint8):
            item = item.long()
    if not isinstance(item, Tensor):
        return item
    if item.dtype == torch.uint8:
        return item.bool()
    if item.is_floating_point() or item.is_complex():
        raise IndexError(f"key must hold integer or bool tensors, got {item.dtype}")
    return int(item) if item.dim() == 0 and item.dtype != torch.bool else item


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool


def is_quickly_valid(key: Any, x: Tensor) -> bool:
    """Whether `key` is a mask, or a few row numbers, which Python checks sooner than torch."""
    if not isinstance(key, Tensor):
        return False
    if key.dtype is not torch.int64 or key.ndim != 1 or not 0 < key.numel() <= 256 or not x.ndim:
        return key.dtype is torch.bool
    rows, size = key.tolist(), x.shape[0]
    return bool(-size <= min(rows) and max(rows) < size)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the address ranges of two tensors on one device meet."""

    def end(x: Tensor) -> int:
        return x.data_ptr() + span(x) * x.element_size()

    try:
        return a.data_ptr() < end(b) and b.data_ptr() < end(a)
    except RuntimeError as error:  # a tensor with no storage of its own
        reraise_interruption(error)
        return True


def split(x: Tensor, key: Any, nonzero: Any) -> Parts:
    """Split `key` and check it against `x`. `nonzero(mask)` gives a mask's coordinates."""
    items = [_as_tensor(item) for item in _items(key)]
    used = sum(
        item.dim() if _is_mask(item) else item is not None and item is not ... for item in items
    )
    if used > x.dim():
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")

    basic: list[Any] = []
    axes: list[int] = []
    indices: list[Tensor] = []
    source = 0  # the next axis of x
    kept = 0  # the next axis of x[basic]
    for item in items:
        if item is ...:
            entries: list[Any] = [slice(None)] * (x.dim() - used)
            used = x.dim()
        elif not isinstance(item, Tensor):
            entries = [item]
        else:
            entries, columns = [slice(None)], [item.long()] if not _is_mask(item) else []
            if not _is_mask(item):
                check_range(item, source, x.shape[source], wraps=True)
            elif item.dim() == 0:  # a new axis, of which True keeps the only element
                entries, columns = [None], [nonzero(item[None])[:, 0]]
            elif item.shape == x.shape[source : source + item.dim()]:
                entries, columns = entries * item.dim(), list(nonzero(item).unbind(1))
            else:
                raise IndexError(
                    f"the shape of the mask {list(item.shape)} does not match the shape of the "
                    f"indexed tensor {list(x.shape)} from dimension {source}"
                )
            axes += range(kept, kept + len(columns))
            indices += [column.to(x.device) for column in columns]
        basic += entries
        source += sum(entry is not None for entry in entries)
        kept += sum(entry is None or isinstance(entry, slice) for entry in entries)

    try:
        torch.broadcast_tensors(*indices or [x])
    except RuntimeError as error:
        reraise_interruption(error)
        shapes = ", ".join(str(list(index.shape)) for index in indices)
        raise IndexError(f"indexing tensors cannot be broadcast together: {shapes}") from None
    return Parts(tuple(basic), axes, indices)


def advanced_key(axes: Sequence[int], indices: Sequence[Tensor]) -> tuple[Any, ...]:
    """The key that applies `indices` along `axes`."""
    by_axis = dict(zip(axes, indices))
    return tuple(by_axis.get(axis, slice(None)) for axis in range(axes[-1] + 1))


def indexed_position(axes: Sequence[int]) -> int:
    """Where the indices' axes are in the result: in place if neighbours, and otherwise first."""
    return axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0


def result_shape(x: Tensor, axes: Sequence[int], indices: Sequence[Tensor]) -> list[int]:
    sizes = [size for axis, size in enumerate(x.shape) if axis not in axes]
    at = indexed_position(axes)
    sizes[at:at] = torch.broadcast_tensors(*indices)[0].shape
    return sizes

"""Guarded `x[key]`, `x[key] = value` and `x[key] += value`."""

from __future__ import annotations

import operator
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from tritonsafe._dispatch.modes import called_by_framework
from tritonsafe._errors import add_note
from tritonsafe._guard.faults import (
    describe,
    is_across_devices,
    is_near_nonzero_limit,
    is_past_nonzero_limit,
    repair,
)
from tritonsafe._ops.index import index, index_put_
from tritonsafe_kernels.index.keys import tensors_in

WATCHED = (Tensor, np.number, np.bool_)

_MASKS = (torch.bool, torch.uint8)


class Subscripted:
    """Stands in for `x` in one subscript."""

    __slots__ = ("x",)

    def __init__(self, x: Any) -> None:
        self.x = x

    def __getitem__(self, key: Any) -> Any:
        if _has_mask_near_limit(self.x, key):
            with called_by_framework:
                return index(self.x, key)
        try:
            return self.x[key]
        except (RuntimeError, IndexError) as error:
            detail = _diagnose(error, self.x, key)
            if detail is None:
                raise
            return repair("index", detail, error, lambda: index(self.x, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if _has_mask_near_limit(self.x, key) and not _is_masked_fill(key, value):
            with called_by_framework:
                index_put_(self.x, key, value)
            return
        try:
            self.x[key] = value
        except (RuntimeError, IndexError) as error:
            detail = _diagnose(error, self.x, key, value)
            if detail is None:
                raise
            repair("index_put_", detail, error, lambda: index_put_(self.x, key, value))


class Updated(Subscripted):
    """Stands in for `x` in one augmented assignment to a subscript."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        selected = super().__getitem__(key)
        has_index = isinstance(selected, Tensor) and any(True for _ in tensors_in(key))
        return _Selected(selected) if has_index else selected


def _in_place(operation: Callable[[Any, Any], Any]) -> Callable[[_Selected, Any], Any]:
    def method(self: _Selected, value: Any) -> Any:
        x = self.x
        try:
            return operation(x, value)
        except RuntimeError as error:
            if not (isinstance(value, Tensor) and is_across_devices(error, x, [value])):
                raise
            detail = f"{describe(x)} updated with {describe(value)}; moved them to {x.device}"
            return repair("index_put_", detail, error, lambda: operation(x, value.to(x.device)))

    return method


class _Selected:
    """What an `Updated` has read. The values are to be written back, so they may be moved."""

    __slots__ = ("x",)

    def __init__(self, x: Tensor) -> None:
        self.x = x


_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
for _name in _OPERATORS.split():
    setattr(_Selected, f"__i{_name}__", _in_place(getattr(operator, f"i{_name}")))


def _has_mask_near_limit(x: Any, key: Any) -> bool:
    for part in key if type(key) is tuple else (key,):
        is_mask = isinstance(part, Tensor) and part.dtype in _MASKS
        if is_mask and is_near_nonzero_limit(part.device, part.numel()):
            return isinstance(x, Tensor) and x.device == part.device
    return False


def _is_masked_fill(key: Any, value: Any) -> bool:
    """torch writes one number from the host through one mask without searching the mask."""
    is_number = not isinstance(value, Tensor) or (value.numel() == 1 and value.device.type == "cpu")
    return is_number and len(list(tensors_in(key))) == 1


def _diagnose(error: Exception, x: Any, key: Any, value: Any = None) -> str | None:
    """What a repair would do, if there is one."""
    if not isinstance(x, Tensor):
        add_note(
            error,
            f"the indexed value is a NumPy scalar ({x!r}), not an array. A variable that held an "
            "array was probably overwritten with one of its elements, as by `a = a[i]`.",
        )
        return None
    indices = list(tensors_in(key))
    values = [value] if isinstance(value, Tensor) else []
    if is_across_devices(error, x, indices + values):
        done = f"moved them to {x.device}"
    elif is_past_nonzero_limit(error, (mask.numel() for mask in indices)):
        done = "searched the mask in pieces"
    else:
        return None
    given = "".join(f", given values {describe(value)}" for value in values)
    return f"{describe(x)} indexed by {', '.join(map(describe, indices))}{given}; {done}"

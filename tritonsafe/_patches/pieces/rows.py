"""Taking some of the rows of a call's arguments."""

from __future__ import annotations

import copy
from typing import Any, Mapping, Sequence, Union

import numpy as np
import torch

from tritonsafe._errors import Mismatch
from tritonsafe._patches.types import Split

#: A slice gives a view, and a list of numbers a copy.
Rows = Union[slice, Sequence[int]]


def take_rows(x: Any, rows: Rows, axis: int = 0) -> Any:
    """Those rows of a tensor, an array or a list, or of each value of a dict."""
    if isinstance(x, Mapping):
        return {key: take_rows(value, rows, axis) for key, value in x.items()}
    if isinstance(x, (list, tuple)) and not isinstance(rows, slice):
        return type(x)(x[row] for row in rows)
    return x[(*[slice(None)] * axis, rows)] if axis else x[rows]


def _length(x: Any, axis: int) -> int:
    if isinstance(x, Mapping):
        return max((_length(value, axis) for value in x.values()), default=0)
    if hasattr(x, "shape"):
        return int(x.shape[axis]) if len(x.shape) > axis else 0
    return len(x) if hasattr(x, "__len__") else 0


class CallRows:
    """A call's arguments by name, and the rows of those that are split.

    One that is None, or has one row for the others to share, is passed whole.
    """

    def __init__(self, named: dict[str, Any], splits: Sequence[Split]) -> None:
        self.named, self.splits = named, splits
        self.lengths = [_length(self._value(x), x.axis) for x in splits]
        self.count = max(self.lengths)

    def _value(self, split: Split) -> Any:
        """What has its rows."""
        value = self.named[split.chooser or split.name]
        if split.key is None:
            return value
        return value.get(split.key) if isinstance(value, Mapping) else None

    def objects(self) -> int:
        """The rows, or the entries of a table that they choose from."""
        return max([self.count, *(len(self.named[x.name]) for x in self.splits if x.chooser)])

    def device(self) -> torch.device:
        """A GPU, if a split argument is on one, or names one."""
        values = [self._value(x) for x in self.splits]
        values += [x for value in values if isinstance(value, Mapping) for x in value.values()]
        places = (getattr(x, "device", x) for x in (*values, self.named.get("device")))
        devices = (x for x in places if isinstance(x, torch.device) and x.type != "cpu")
        return next(devices, torch.device("cpu"))

    def part(self, rows: Rows) -> dict[str, Any]:
        named = dict(self.named)
        for split, length in zip(self.splits, self.lengths):
            if length not in (0, 1, self.count):
                raise Mismatch(f"{split.name} has {length:,} rows, and not {self.count:,}")
            if length != self.count:
                continue
            some = take_rows(self._value(split), rows, split.axis)
            if split.chooser:
                named[split.name] = named[split.name][some]
                named[split.chooser] = _numbers_like(some)
            elif split.key:
                named[split.name] = copy.copy(named[split.name])
                named[split.name][split.key] = some
            else:
                named[split.name] = some
        return named


def _numbers_like(index: Any) -> Any:
    if isinstance(index, torch.Tensor):
        return torch.arange(len(index), dtype=index.dtype, device=index.device)
    return np.arange(len(index))

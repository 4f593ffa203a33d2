"""The `Substitute` that each top-k assigner starts from."""

from __future__ import annotations

import abc
import math
from typing import Any

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch
from tritonsafe_plugins._families.fast import FastPath

CROWDED = "its boxes x anchors tensors overflow memory on a crowded image, and slow each step"
ONLY_COUNTS = "labels that failed to load go unnoticed; this only counts boxes"


class Assigner(FastPath):
    op = "assign"
    #: The stock code's peak for each box and anchor, as measured for float32.
    bytes_per_pair: float
    probe_device: torch.device | str = "cpu"

    @abc.abstractmethod
    def shape(self, *args: Any, **_: Any) -> tuple[int, ...]:
        """The numbers of boxes and anchors, after that of images if the call has several."""

    def stock_bytes(self, *args: Any) -> float:
        return math.prod(self.shape(*args)) * self.bytes_per_pair

    def describe(self, *args: Any) -> str:
        *images, boxes, anchors = self.shape(*args)
        batch = "".join(f"{count:,} image{'s' * (count != 1)} x " for count in images)
        return f"{batch}{boxes:,} boxes x {anchors:,} anchors"

    def box_count(self, *args: Any) -> int:
        return self.shape(*args)[-2]


def require_float32(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.dtype != torch.float32:
            raise Mismatch(f"the {name} are {getattr(x, 'dtype', type(x).__name__)}, not float32")


def refuse_float64(*values: Any) -> None:
    """The ops on pairs rank float32, to which only narrower types can be widened."""
    if any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in values):
        raise Mismatch("some of the input or of the costs is float64")


def names_in(function: Any) -> tuple[str, ...]:
    """The attributes and globals that a function mentions, which tell its releases apart."""
    return tuple(getattr(getattr(function, "__code__", None), "co_names", ()))


def class_of(method: Any) -> Any:
    return method.__globals__[method.__qualname__.partition(".")[0]]


def parameters_of(method: Any) -> tuple[str, ...]:
    """Those after `self`. It is quicker than `inspect`, for a call that may be small."""
    return tuple(method.__code__.co_varnames[1 : method.__code__.co_argcount])

"""Checks that several ops share."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def as_integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def require_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def require_one_device(names: str, first: Tensor, second: Tensor) -> None:
    if first.device != second.device:
        raise ValueError(f"{names} must be on one device, got {first.device} and {second.device}")

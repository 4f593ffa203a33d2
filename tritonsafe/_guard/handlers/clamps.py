"""Integers that are clamped in place to a float bound."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonsafe._errors import add_note
from tritonsafe._guard.faults import describe, operands, repair
from tritonsafe._reporting import notes


def with_whole_bounds(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        x, *bounds = operands(function, args, kwargs, "min", "max")
        if not _is_a_float_bound(error, x):
            notes.add_by_message(error)
            raise
        bounds = [bound for bound in (*bounds, kwargs.get("min")) if bound is not None]
        given = [torch.as_tensor(bound, dtype=torch.float64) for bound in bounds]
        if not all(bool((bound.to(x.dtype) == bound).all()) for bound in given):
            add_note(error, f"a bound is not a value of {x.dtype}. Round it the way you intend.")
            raise

        def whole(value: Any) -> Any:
            if not any(value is bound for bound in bounds):
                return value
            return value.to(x.device, x.dtype) if isinstance(value, Tensor) else int(value)

        def mend() -> Any:
            return function(*map(whole, args), **{key: whole(kwargs[key]) for key in kwargs})

        detail = f"{x.dtype} {describe(x)} with whole numbers as float bounds; converted them"
        return repair(function.__name__, detail, error, mend)


def _is_a_float_bound(error: Exception, x: Tensor) -> bool:
    is_about_dtypes = "can't be cast" in str(error) or "Found dtype" in str(error)
    return is_about_dtypes and not x.is_floating_point() and x.dtype != torch.bool

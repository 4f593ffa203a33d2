"""A mask with too many elements for torch to search."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from tritonsafe._dispatch.modes import called_by_framework
from tritonsafe._guard import faults
from tritonsafe._guard.faults import describe, operands, repair
from tritonsafe._guard.handlers.indexed import on_one_device
from tritonsafe._ops import nonzero as ours


def where(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With a mask alone it is a search."""
    is_search = len(args) + len(kwargs) == 1
    return (nonzero if is_search else on_one_device)(function, *args, **kwargs)


def nonzero(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    x, *others = operands(function, args, kwargs)
    as_tuple = function.__name__ == "where" or kwargs.get("as_tuple", False)
    is_search = not others and kwargs.keys() <= {"input", "as_tuple"}
    if not (is_search and isinstance(x, Tensor) and x.numel() > faults.LARGE_MASK):
        return function(*args, **kwargs)
    if faults.is_near_nonzero_limit(x.device, x.numel()):
        with called_by_framework:
            return ours.nonzero(x, as_tuple=as_tuple)
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if not faults.is_past_nonzero_limit(error, [x.numel()]):
            raise
        detail = f"{describe(x)} is too large for torch; searched it in pieces"
        return repair("nonzero", detail, error, lambda: ours.nonzero(x, as_tuple=as_tuple))


def _broadcast_size(x: Tensor, mask: Tensor) -> int:
    pairs = itertools.zip_longest(reversed(x.shape), reversed(mask.shape), fillvalue=1)
    return math.prod(b if a == 1 else a for a, b in pairs)


def masked_select(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    x, mask, *others = operands(function, args, kwargs, "mask")
    is_plain = isinstance(x, Tensor) and isinstance(mask, Tensor) and not others
    if not is_plain or not kwargs.keys() <= {"input", "mask"} or getattr(x, "is_nested", False):
        return on_one_device(function, *args, **kwargs)
    size = _broadcast_size(x, mask)
    is_usual = (mask.dtype, mask.device) == (torch.bool, x.device)
    if is_usual and faults.is_near_nonzero_limit(x.device, size):
        with called_by_framework:
            return ours.masked_select(x, mask)
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        if not (
            faults.is_across_devices(error, x, [mask])
            or faults.is_past_nonzero_limit(error, [size])
        ):
            raise
        detail = f"{describe(x)} selected by {describe(mask)}; the result is on {x.device}"
        return repair("masked_select", detail, error, lambda: ours.masked_select(x, mask))

"""A `-1` in the shape of an empty tensor."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from tritonsafe._guard.empty_step import watch
from tritonsafe._guard.empty_step.hooks import watch_this_step
from tritonsafe._guard.faults import operands, repair
from tritonsafe._guard.history import Site, histories, shape_for_empty
from tritonsafe._ops.empty_shapes import axis_of_minus_one


def reshape(site: Site, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    x, shape = getattr(function, "__self__", None), args
    if kwargs or not isinstance(x, Tensor) or not args:
        x, *given = operands(function, args, kwargs, "size" if "size" in kwargs else "shape")
        shape = tuple(given)
    if isinstance(shape[0], (tuple, list)):
        shape = tuple(shape[0])
    try:
        result = function(*args, **kwargs)
    except RuntimeError as error:
        if "tensor of 0 elements" not in str(error):
            raise
        op = function.__name__
        hint = f", or call tritonsafe.{op}(x, shape, if_empty=size)"
        sizes, detail = shape_for_empty(site, x.shape, shape, error, hint)
        return _repaired(site, op, detail, error, x, sizes)
    if (axis := axis_of_minus_one(shape)) is not None and _has_real_elements(x):
        _remember(site, x.shape, result.shape, axis)
    return result


def unflatten(site: Site, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It is a reshape of one axis."""
    x, dim, shape = operands(function, args, kwargs, "dim", "sizes")[:3]
    if type(dim) is not int or not isinstance(shape, (tuple, list)):
        return function(*args, **kwargs)
    try:
        result = function(*args, **kwargs)
    except RuntimeError as error:
        if "tensor of 0 elements" not in str(error):
            raise
        sizes, detail = shape_for_empty(site, [x.shape[dim]], shape, error)
        return _repaired(site, "unflatten", detail, error, x, dim, sizes)
    if (axis := axis_of_minus_one(shape)) is not None and _has_real_elements(x):
        _remember(site, (x.shape[dim],), result.shape[dim % x.dim() :][: len(shape)], axis)
    return result


def _has_real_elements(x: Any) -> bool:
    """A proxy or a symbolic size belongs to a trace, and would spoil the calls after it."""
    count = x.numel() if isinstance(x, Tensor) and not getattr(x, "is_nested", False) else None
    return type(count) is int and count > 0


def _remember(site: Site, before: Sequence[int], after: Sequence[int], axis: int) -> None:
    histories[site[0]].record(before, after, axis)
    watch.note_full_batch(site[0])


def _repaired(site: Site, op: str, detail: str, error: Exception, x: Tensor, *args: Any) -> Any:
    result = repair(op, detail, error, lambda: getattr(x, op)(*args))
    watch_this_step(site[0], error)
    return result

"""Guarded calls of torch's functions and tensors' methods.

Each handler takes the stock callable and its arguments, tries it first, and acts only on the error
that it knows.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe._code.risky_sites import JOINS, REDUCTIONS, RESHAPES
from tritonsafe._dispatch.modes import called_by_framework, is_capturing
from tritonsafe._errors import add_note
from tritonsafe._guard import faults
from tritonsafe._guard.empty_step import means, watch
from tritonsafe._guard.empty_step.hooks import watch_this_step
from tritonsafe._guard.faults import describe, repair
from tritonsafe._guard.history import histories
from tritonsafe._ops import empty_shapes
from tritonsafe._ops.index import gather, index_select
from tritonsafe._ops.nonzero import masked_select, nonzero
from tritonsafe._reporting import labels
from tritonsafe._reporting.ragged import explain_shapes


def guarded(function: Any, site: tuple[str, str] | None) -> Any:
    """`function` behind its handler, if it is one of torch's.

    The `site` of a reshape is its place in the source, and what `sources_of_sizes` made of that.
    """
    name = function.__name__
    handler = _HANDLERS.get(name)
    is_torch = isinstance(function.__self__, Tensor) or function is vars(torch).get(name)
    if handler is None or not is_torch or is_capturing():
        return function
    if handler is _reshape:
        return functools.partial(_reshape, site or ("", ""), function)
    if handler is means.mean_or_zero and not (function is torch.mean and watch.current):
        return function
    return functools.partial(handler, function)


def _operands(function: Any, args: Any, kwargs: Any, *names: str) -> list[Any]:
    """The tensor and the named arguments, however they were passed. None for one left out."""
    given = [function.__self__, *args] if isinstance(function.__self__, Tensor) else list(args)
    return given + [kwargs.get(name) for name in ("input", *names)[len(given) :]]


def _reshape(site: tuple[str, str], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    x, shape = function.__self__, args
    if kwargs or not isinstance(x, Tensor) or not args:
        x, *given = _operands(function, args, kwargs, "size" if "size" in kwargs else "shape")
        shape = tuple(given)
    if isinstance(shape[0], (tuple, list)):
        shape = tuple(shape[0])
    try:
        result = function(*args, **kwargs)
    except RuntimeError as error:
        if "tensor of 0 elements" not in str(error):
            raise
        return _reshape_empty(site, function.__name__, x, [int(size) for size in shape], error)
    for axis, size in enumerate(shape):
        # A size may be a tensor, and comparing that would wait for its device.
        if type(size) is int and size == -1 and _has_real_elements(x):
            histories[site[0]].record(x.shape, result.shape, axis)
            watch.note_full_batch(site[0])
            break
    return result


def _has_real_elements(x: Any) -> bool:
    """A proxy or a symbolic size belongs to a trace, and would spoil the calls after it."""
    count = x.numel() if isinstance(x, Tensor) and not getattr(x, "is_nested", False) else None
    return type(count) is int and count > 0


def _reshape_empty(
    site: tuple[str, str], op: str, x: Tensor, shape: list[int], error: Exception
) -> Any:
    place, sources = site
    history = histories[place]
    value, grounds = history.resolve(tuple(x.shape), shape, sources)
    if value is None:
        add_note(
            error,
            f"the tensor, of shape {tuple(x.shape)}, is empty, probably because this batch has no "
            f"objects, and the -1 cannot be known: {grounds}. Write the size in place of the -1, "
            f"or call tritonsafe.{op}(x, shape, if_empty=size).",
        )
        raise error
    history.empties_in_a_row += 1
    if history.empties_in_a_row == labels.LONG_RUN:
        labels.warn_of_empty_run()
    detail = f"empty {tuple(x.shape)} into {tuple(shape)}; took -1 to be {value}, {grounds}"
    sizes = empty_shapes.with_minus_one_as(shape, value)
    result = repair(op, detail, error, lambda: getattr(x, op)(sizes))
    watch_this_step(place, error)
    return result


def _nonzero(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = _operands(function, args, kwargs)
    x, as_tuple = operands[0], function.__name__ == "where" or kwargs.get("as_tuple", False)
    is_search = len(operands) == 1 and kwargs.keys() <= {"input", "as_tuple"}
    if not (is_search and isinstance(x, Tensor) and x.numel() > faults.LARGE_MASK):
        return function(*args, **kwargs)
    if faults.is_near_nonzero_limit(x.device, x.numel()):
        with called_by_framework:
            return nonzero(x, as_tuple=as_tuple)
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if not faults.is_past_nonzero_limit(error, [x.numel()]):
            raise
        detail = f"{describe(x)} is too large for torch; searched it in pieces"
        return repair("nonzero", detail, error, lambda: nonzero(x, as_tuple=as_tuple))


def _broadcast_size(x: Tensor, mask: Tensor) -> int:
    pairs = itertools.zip_longest(reversed(x.shape), reversed(mask.shape), fillvalue=1)
    return math.prod(b if a == 1 else a for a, b in pairs)


def _masked_select(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    x, mask, *others = _operands(function, args, kwargs, "mask")
    if (
        isinstance(x, Tensor)
        and isinstance(mask, Tensor)
        and not others
        and kwargs.keys() <= {"input", "mask"}
        and (mask.dtype, mask.device) == (torch.bool, x.device)
        and not getattr(x, "is_nested", False)
        and faults.is_near_nonzero_limit(x.device, _broadcast_size(x, mask))
    ):
        with called_by_framework:
            return masked_select(x, mask)
    return _selecting(masked_select, "mask")(function, *args, **kwargs)


def _selecting(op: Callable[..., Tensor], *names: str) -> Callable[..., Any]:
    def handler(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            operands = _operands(function, args, kwargs, *names)
            x, chooser = operands[0], operands[-1]
            known = faults.is_across_devices(error, x, [chooser]) or faults.is_past_nonzero_limit(
                error, [_broadcast_size(x, chooser)]
            )
            if not known or not kwargs.keys() <= {"input", *names}:
                raise
            detail = f"{describe(x)} selected by {describe(chooser)}; the result is on {x.device}"
            return repair(op.__name__, detail, error, lambda: op(*operands))

    return handler


def _clamp(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        x, *bounds = _operands(function, args, kwargs, "min", "max")
        if "can't be cast" not in str(error) or x.is_floating_point() or x.dtype == torch.bool:
            raise
        given = [torch.as_tensor(b, dtype=torch.float64) for b in bounds if b is not None]
        if not all(bool((bound.to(x.dtype) == bound).all()) for bound in given):
            add_note(error, f"a bound is not a value of {x.dtype}. Round it the way you intend.")
            raise
        whole = [
            b.to(x.device, x.dtype) if isinstance(b, Tensor) else b if b is None else int(b)
            for b in bounds
        ]
        detail = f"{x.dtype} {describe(x)} with whole numbers as float bounds; converted them"
        return repair("clamp_", detail, error, lambda: x.clamp_(*whole))


def _join(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        tensors: Any = args[0] if args else kwargs.get("tensors")
        if isinstance(tensors, (list, tuple)) and not tensors:
            add_note(error, f"there are no tensors to join, so no right result. {_NO_OBJECTS}")
        elif function.__name__ == "stack" and "equal size" in str(error):
            add_note(
                error,
                f"{explain_shapes([tuple(x.shape) for x in tensors], 'tensor')} If they are meant "
                "to differ, use tritonsafe.stack or tritonsafe.pack.",
            )
        raise


def _reduce(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        x = _operands(function, args, kwargs)[0]
        if isinstance(x, Tensor) and x.numel() == 0:
            name, shape = function.__name__, tuple(x.shape)
            add_note(error, f"{name} of an empty axis of {shape} has no right value. {_NO_OBJECTS}")
        raise


_NO_OBJECTS = (
    "Probably this batch has no objects, which the code must handle before this line. If every "
    "batch is empty, the labels did not load."
)

_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(JOINS, _join),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "nonzero": _nonzero,
    "where": _nonzero,
    "masked_select": _masked_select,
    "gather": _selecting(gather, "dim", "index"),
    "index_select": _selecting(index_select, "dim", "index"),
    "clamp_": _clamp,
    "mean": means.mean_or_zero,
}

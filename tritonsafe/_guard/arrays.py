"""Guarded calls of NumPy's functions and arrays' methods. It does not import torch."""

from __future__ import annotations

import functools
import sys
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from tritonsafe._code.families import JOINS
from tritonsafe._errors import add_note
from tritonsafe._guard.history import Site, histories, shape_for_empty
from tritonsafe._ops.empty_shapes import axis_of_minus_one, is_ambiguous
from tritonsafe._reporting import notes
from tritonsafe._reporting.repairs import report_repair

#: The type of NumPy's functions, which is its own from 1.25.
FUNCTION_TYPE = type(np.reshape)


def guarded(function: Any, name: str, site: Site) -> Any:
    """`function` behind its handler, or None if it is not one of NumPy's."""
    if name in JOINS and function is vars(np).get(name):
        return functools.partial(_join, function)
    is_method = type(function) is BuiltinFunctionType and isinstance(function.__self__, np.ndarray)
    if name == "reshape" and (is_method or function in (np.reshape, np.ndarray.reshape)):
        return functools.partial(_reshape, site, function)
    return None


def _join(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except ValueError as error:
        if "need at least one array" in str(error):
            add_note(error, notes.NOTHING_TO_JOIN)
        raise


def _array_and_shape(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if function is np.reshape:
        given = [*args, *(kwargs[name] for name in ("a", "shape", "newshape") if name in kwargs)]
        x, *shape = given[:2]
    else:
        x, *shape = args if function is np.ndarray.reshape else (function.__self__, *args)
    return x, shape[0] if shape and isinstance(shape[0], (tuple, list)) else shape


def _reshape(site: Site, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
    except ValueError as error:
        if "array of size 0" not in str(error):
            raise
        x, shape = _array_and_shape(function, args, kwargs)
        shape = np.ravel(shape).tolist()
        if not is_ambiguous(np.shape(x), shape):
            raise
        sizes, detail = shape_for_empty(site, np.shape(x), shape, error)
        report_repair("reshape", detail, error)
        if "torch" in sys.modules:
            from tritonsafe._guard.empty_step.hooks import watch_this_step

            watch_this_step(site[0], error)
        return np.reshape(x, sizes)
    x, shape = _array_and_shape(function, args, kwargs)
    axis = axis_of_minus_one(shape)
    if axis is not None and isinstance(x, np.ndarray) and x.size and result.ndim == len(shape):
        histories[site[0]].record(x.shape, result.shape, axis)
        if watch := sys.modules.get("tritonsafe._guard.empty_step.watch"):
            watch.note_full_batch(site[0])
    return result

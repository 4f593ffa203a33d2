"""Guarded calls of torch's functions and tensors' methods: which handler each gets.

A handler takes the stock callable and its arguments, tries it first, and acts only on the error
that it knows.
"""

from __future__ import annotations

import functools
from types import BuiltinFunctionType
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe._code import families
from tritonsafe._dispatch.modes import is_capturing
from tritonsafe._guard.empty_step import means, watch
from tritonsafe._guard.handlers import clamps, explained, indexed, reshapes, searches
from tritonsafe._guard.history import Site

_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(families.INDEXED, indexed.on_one_device),
    **dict.fromkeys(families.CLAMPS, clamps.with_whole_bounds),
    **dict.fromkeys(families.JOINS, explained.join),
    **dict.fromkeys(families.REDUCTIONS, explained.reduce),
    **dict.fromkeys(families.RANKINGS, explained.rank),
    "load": explained.by_message,
    "view": reshapes.reshape,
    "reshape": reshapes.reshape,
    "unflatten": reshapes.unflatten,
    "nonzero": searches.nonzero,
    "argwhere": searches.nonzero,
    "where": searches.where,
    "masked_select": searches.masked_select,
    "mean": means.mean_or_zero,
}


def _is_torchs(function: Any, name: str) -> bool:
    """A function of the module, or a method, bound or not, that no subclass has overridden."""
    if type(function) is BuiltinFunctionType and isinstance(function.__self__, Tensor):
        return True
    unbound = getattr(function, "__func__", function)
    return function is vars(torch).get(name) or unbound is getattr(Tensor, name, None)


def guarded(function: Any, name: str, site: Site) -> Any:
    """`function` behind its handler, or None if it is not one of torch's."""
    handler = _HANDLERS.get(name)
    if handler is None or not _is_torchs(function, name):
        return None
    if name == "mean" and not (function is torch.mean and watch.current):
        return function
    if is_capturing():
        return function
    if name in families.RESHAPES:
        return functools.partial(handler, site, function)
    return functools.partial(handler, function)

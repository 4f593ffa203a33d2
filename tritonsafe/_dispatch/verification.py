"""Comparing a fast result with the stock one, bit for bit."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe import _settings
from tritonsafe._dispatch import host_memory
from tritonsafe._errors import RequestedError
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import is_out_of_memory
from tritonsafe_kernels.layout import as_words


def difference(actual: Any, expected: Any) -> str | None:
    """How two results differ, or None. Tensors may be nested in tuples, lists and dicts.

    Tensors must agree in shape, dtype, device and bits, except that any NaN equals any other.
    """
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return _tensor_difference(actual.detach(), expected.detach())
    if isinstance(actual, dict) and isinstance(expected, dict) and list(actual) == list(expected):
        pairs = [(key, actual[key], expected[key]) for key in actual]
    elif isinstance(actual, (tuple, list)) and isinstance(expected, (tuple, list)):
        if len(actual) != len(expected):
            return f"{len(actual)} items where {len(expected)} were expected"
        if {*map(type, actual), *map(type, expected)} == {int} and list(actual) == list(expected):
            return None  # a mask's runs may be millions
        pairs = list(zip(range(len(actual)), actual, expected))
    elif type(actual) is not type(expected) or isinstance(actual, dict) or actual != expected:
        return f"{actual!r} where {expected!r} was expected"
    else:
        pairs = []
    for key, left, right in pairs:
        if found := difference(left, right):
            return f"item {key!r}: {found}"
    return None


def _tensor_difference(actual: Tensor, expected: Tensor) -> str | None:
    for name in ("shape", "dtype", "device"):
        if getattr(actual, name) != getattr(expected, name):
            return f"{name} {getattr(actual, name)} where {getattr(expected, name)} was expected"
    if actual.numel() == 0:
        return None
    unequal = (as_words(actual) != as_words(expected)).reshape(actual.numel(), -1).any(1)
    if not unequal.any():
        return None
    unequal &= ~(actual.isnan() & expected.isnan()).reshape(-1)
    if not unequal.any():
        return None
    first = int(unequal.to(torch.uint8).argmax())
    got, wanted = (x.reshape(-1)[first].item() for x in (actual, expected))
    return (
        f"{int(unequal.sum()):,} of {actual.numel():,} values differ; the first, at {first}, is "
        f"{got} where {wanted} was expected"
    )


def _is_too_much_for_the_host(size: float) -> bool:
    """It leaves half of what is free, and assumes a small machine where that is not known."""
    free = host_memory.free_bytes() if size else math.inf
    return size > (2**31 if free == math.inf else free / 2)


def verify(name: str, result: Any, stock: Callable[[], Any], host_bytes: float = 0) -> None:
    """Under `TRITONSAFE_VERIFY=1`, raise unless `stock()` gives the bits of `result`.

    The comparison is skipped, with one warning, if `stock` runs out of memory, or if `host_bytes`,
    the host memory that it would need, is not available.
    """
    if not _settings.current.verify:
        return
    try:
        if _is_too_much_for_the_host(host_bytes):
            raise MemoryError
        found = difference(result, stock())
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        log.warn_once(("verify", name), f"{name} was not verified: the stock code does not fit")
        return
    if found:
        raise RequestedError(f"tritonsafe: {name} differs from the stock code: {found}")

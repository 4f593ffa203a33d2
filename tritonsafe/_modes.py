"""The circumstances in which an op is called."""

from __future__ import annotations

import sys
import threading
from typing import Any, Callable

import torch
from torch import Tensor


def _never(*_: object) -> bool:
    return False


def _first(*paths: str) -> Callable[..., bool]:
    """The first of these functions that this version of torch has."""
    for path in paths:
        found: Any = torch
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is not None:
            return found  # type: ignore[no-any-return]
    return _never


#: True only in code that `torch.compile` is tracing, and quick.
is_dynamo_tracing = _first("compiler.is_dynamo_compiling", "_utils.is_compiling")

_is_compiling = _first("compiler.is_compiling", "_utils.is_compiling")
is_tracing = _first("jit.is_tracing")
_has_tracer = _first("_C._is_tracing", "jit.is_tracing")  # quicker, but a graph break
_is_transformed = _first("_C._functorch.is_functorch_wrapped_tensor")
_dispatch_modes = _first("_C._len_torch_dispatch_stack")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_capturing() -> bool:
    """Whether torch is recording a graph, which a kernel launch would silently be missing from."""
    return _is_compiling() or _has_tracer()


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


_call_outside_dynamo = None


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` as it is written.

    When `torch.compile` gives up on a frame, it still tries each function that the frame calls.
    """
    global _call_outside_dynamo
    if _call_outside_dynamo is None:
        disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
        if disable is None:
            return function(*args)
        _call_outside_dynamo = disable(_call)
    return _call_outside_dynamo(function, *args)


def is_plain(x: Tensor) -> bool:
    """Whether `x` is ordinary memory, which may be read without going through torch."""
    return (
        type(x) in _PLAIN_TYPES
        and x.layout is torch.strided
        and not (x.is_quantized or x.is_meta or _is_transformed(x) or _dispatch_modes())
    )


class _Hosted(threading.local):
    """A context for ops that run on a framework's behalf.

    There, a `TRITONSAFE_BACKEND` that cannot run gives way to torch, where a direct call raises.
    """

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


hosted = _Hosted()

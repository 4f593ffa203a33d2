"""The registry's table, and adding to it."""

from __future__ import annotations

import importlib
from typing import Any, Callable

import torch

from tritonsafe import _boot
from tritonsafe._dispatch.implementations import Implementation
from tritonsafe._dispatch.registry import Op
from tritonsafe._ops.arguments import as_integer, require_choice

#: Every `Op` in the modules that have a row in `tritonsafe/__init__.py`.
OPS = {
    op.name: op
    for module in _boot.op_modules
    for op in vars(importlib.import_module(module)).values()
    if isinstance(op, Op)
}
_PUBLIC = [name for name, op in OPS.items() if op.is_public]


def has_kernel(op: str, device: torch.device) -> bool:
    require_choice("op", op, *_PUBLIC)
    return OPS[op].is_accelerated(device)


def register(
    op: str,
    function: Callable[..., Any],
    *,
    name: str,
    backend: str = "triton",
    priority: int = 100,
    accepts: Callable[..., bool] | None = None,
) -> None:
    """Add an implementation of `op`, in place of any other with that `name`.

    Of those whose `accepts` returns true for the arguments, the one with the highest `priority`
    runs; the built-in ones have 20 or less. It is compared with torch before its first use on each
    device. docs/architecture.md lists the arguments of each op.
    """
    require_choice("op", op, *_PUBLIC)
    require_choice("backend", backend, "triton", "torch")
    if not callable(function) or not (accepts is None or callable(accepts)):
        raise TypeError("function and accepts must be callable")
    if not isinstance(name, str) or name in ("", "torch"):
        raise ValueError(f"name must be a string other than 'torch', the reference's, got {name!r}")

    def refuses(*args: Any) -> str | None:
        return None if accepts is None or accepts(*args) else f"{name} does not accept this input"

    OPS[op].add(
        Implementation(name, backend, as_integer("priority", priority, 1), function, refuses)
    )

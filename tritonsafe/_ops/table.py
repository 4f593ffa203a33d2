"""The registry's table, and adding to it."""

from __future__ import annotations

from typing import Any, Callable

import torch

from tritonsafe._dispatch.implementations import Implementation
from tritonsafe._ops.arguments import as_integer, require_choice
from tritonsafe._ops.index import GATHER, INDEX, INDEX_PUT, INDEX_SELECT
from tritonsafe._ops.match import MATCH
from tritonsafe._ops.nonzero import MASKED_SELECT, NONZERO
from tritonsafe._ops.reshape import RESHAPE
from tritonsafe._ops.stack import PACK, STACK

_ROWS = NONZERO, MASKED_SELECT, MATCH, RESHAPE, INDEX, INDEX_PUT, GATHER, INDEX_SELECT, STACK, PACK
OPS = {op.name: op for op in _ROWS}


def has_kernel(op: str, device: torch.device) -> bool:
    require_choice("op", op, *OPS)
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
    require_choice("op", op, *OPS)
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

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

    Of those that accept a call, the one with the highest `priority` runs. Before its first use on
    each device it is compared with torch, on small fixed inputs, or on the call's own if it accepts
    none of those. If it disagrees, or raises where torch does not, it is switched off on that
    device with one warning. If it runs out of memory, the next implementation takes the call.

    Args:
        op: a name from the table below.
        function: it must provide its own gradients.
        name: what `status` and warnings call it.
        backend: `"triton"` runs only where Triton can. `"torch"` runs anywhere.
        priority: at least 1. The built-in implementations have 20 or less.
        accepts: whether `function` takes these arguments. By default it takes all.

    `function` and `accepts` are given validated arguments, by position::

        nonzero        x
        masked_select  x, mask                  They have one shape.
        reshape        x, shape                 Only when a copy is needed. The shape has no -1.
        index          x, axes, indices         One int64 index for each axis. They broadcast,
                                                and are in range, but may be negative.
        index_put_     x, axes, indices, value  As for index. Return x.
        gather         x, dim, index, device    Check the index's range yourself.
        index_select   x, dim, index, device    The same.
        stack          tensors, shape, padding_value
                                                Return the data.
        pack           tensors                  Return the data.
        match_boxes    boxes, anchors, options  options has the op's keyword arguments as
                                                attributes, and the rules' name in rules.name.
                                                Return (box, label, iou).
        box_pairs      boxes, anchors, margin   Both have an axis of images, and one dtype.
                                                Anchors that are shared have one image.
        top_pairs      groups, values, k, count
                                                The values are float32.
        best_pairs     groups, values, count    The same.
        mask_iou       a, b                     Return int64 counts of pixels: the (N, M) that
                                                are shared, and the (N,) and (M,) areas.
        encode_masks   masks, compressed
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

"""`reshape` and `view`."""

from __future__ import annotations

from functools import partial
from typing import Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, kernel
from tritonsafe._dispatch.modes import is_capturing, is_tracing
from tritonsafe._dispatch.registry import Op, resolve_backend
from tritonsafe._ops import empty_shapes, samples, scriptable, thresholds
from tritonsafe._ops.arguments import as_integer, require_tensor
from tritonsafe_kernels.errors import reraise_interruption
from tritonsafe_kernels.reshape import fallback


def _samples(device: torch.device) -> Iterator[Arguments]:
    yield samples.values(5, 30, 8, device=device).transpose(0, 1), (30, 40)


@samples.on_every_layout
def _cases(x: Tensor) -> samples.Calls:
    return partial(reshape, x[:, 1:], (-1,)), lambda: x[:, 1:].reshape(-1)


def is_wide(x: Tensor, *_: object) -> bool:
    return x.numel() >= thresholds.WIDE_OFFSETS


RESHAPE = Op(
    "reshape",
    fallback.reshape,
    kernel(launcher("reshape", "reshape"), is_worthwhile=is_wide),
    samples=_samples,
    cases=_cases,
)


def _resolve_shape(x: Tensor, shape: int | Sequence[int], if_empty: int | None) -> Sequence[int]:
    """`shape`, with a `-1` that torch would refuse replaced by its value."""
    require_tensor("x", x)
    if isinstance(shape, int):
        shape = (shape,)
    elif not isinstance(shape, (tuple, list)):
        raise TypeError(f"shape must be a tuple or list of integers, got {type(shape).__name__}")
    if if_empty is not None:
        if_empty = as_integer("if_empty", if_empty, least=0)
    if is_tracing() or x.numel() != 0:
        return shape
    shape = [as_integer("each size in shape", size) for size in shape]
    if not empty_shapes.is_ambiguous(x.shape, shape):
        return shape
    value = empty_shapes.cancel_zeros(x.shape, shape) if if_empty is None else if_empty
    if value is None:
        raise RuntimeError(
            f"cannot reshape a tensor of shape {tuple(x.shape)} into {tuple(shape)}: it has no "
            "elements, so the -1 could be any size. Pass that size as if_empty."
        )
    return empty_shapes.with_minus_one_as(shape, value)


@scriptable.scripted_as(scriptable.reshape)
def reshape(
    x: Tensor,
    shape: int | Sequence[int],
    *,
    if_empty: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x.reshape(shape)`, which also takes a `-1` when `x` has no elements.

    That `-1` becomes `if_empty`. Without it, the zeros of the two shapes are taken to be the same
    axes and cancelled, so `(0, 2048, 1, 1)` into `(0, -1)` gives `(0, 2048)`; if what is left does
    not divide, the call raises.

    Pass `if_empty` when the zeros may be different axes. If `(0, 3)` stands for `(3 * n, 3)` and
    the new shape is `(n, -1, 3)`, cancelling gives 1 where 3 is right.
    """
    shape = _resolve_shape(x, shape, if_empty)
    if is_capturing() or (RESHAPE.allows_shortcut(backend) and not is_wide(x)):
        return x.reshape(shape)
    try:
        viewed = x.view(shape)
    except RuntimeError as error:
        reraise_interruption(error)
        sizes = x.new_empty(()).expand(x.shape).reshape(shape).shape  # torch checks, without a copy
        copied: Tensor = RESHAPE(backend, x.device, x, tuple(sizes))
        return copied
    RESHAPE.require(backend, x.device)
    return viewed


@scriptable.scripted_as(scriptable.view)
def view(
    x: Tensor,
    shape: int | Sequence[int],
    *,
    if_empty: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x.view(shape)`, with the `-1` of an empty tensor as in `reshape`. It never moves data."""
    shape = _resolve_shape(x, shape, if_empty)
    if not is_capturing() and resolve_backend(backend) == "triton":
        RESHAPE.require(backend, x.device)
    return x.view(shape)

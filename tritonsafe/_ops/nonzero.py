"""`nonzero` and `masked_select`."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator, Literal, overload

import torch
from torch import Tensor

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, Implementation, kernel, with_scratch
from tritonsafe._dispatch.limits import GPU_SEARCH_HAS_LIMIT
from tritonsafe._dispatch.modes import how_to_run, is_plain
from tritonsafe._dispatch.registry import Case, Op
from tritonsafe._ops import samples, scriptable, thresholds
from tritonsafe._ops.arguments import require_tensor
from tritonsafe._ops.custom import custom_op
from tritonsafe_kernels.errors import reraise_interruption
from tritonsafe_kernels.nonzero import fallback, large, sparse

#: Below this many elements torch is called directly, because no other path repays its set-up.
_SMALL = 2**18


def _nonzero_samples(device: torch.device) -> Iterator[Arguments]:
    yield ((samples.scrambled(5, 7, 131, below=50) == 0).to(device),)
    yield (samples.values(67, 70, device=device).sub(90).relu().t(),)


def _select_samples(device: torch.device) -> Iterator[Arguments]:
    x = samples.values(67, 70, device=device)
    yield x, x > 90


def _nonzero_cases(device: torch.device, full_size: bool) -> Iterator[Case]:
    yield from samples.on_every_layout(lambda x: (partial(nonzero, x), x.nonzero))(
        device, full_size
    )
    hits = [[0], [2**31 - 1], [2**31], [2**32 + 1]]

    def search_past_32_bits(backend: str) -> Tensor:
        mask = torch.zeros(2**32 + 3, dtype=torch.bool, device=device)
        for (position,) in hits:
            mask[position] = True
        return nonzero(mask, backend=backend)

    if full_size:
        yield Case(
            "offsets past 2^32", search_past_32_bits, partial(torch.tensor, hits, device=device)
        )


@samples.on_every_layout
def _select_cases(x: Tensor) -> samples.Calls:
    mask = x.flip(0) != 0
    return partial(masked_select, x, mask), lambda: x[mask]


def _sparse_refuses(x: Tensor) -> str | None:
    fits = x.device.type == "cpu" and x.dtype == torch.bool and x.dim() and x.is_contiguous()
    return None if fits else "it takes contiguous bool tensors on the CPU"


def _is_sparse(x: Tensor) -> bool:
    is_candidate = x.numel() >= _SMALL and not _sparse_refuses(x) and is_plain(x)
    return is_candidate and sparse.looks_sparse(x)


def _is_for_torch(x: Tensor) -> bool:
    """On a GPU, torch's own op is tried first. The reference follows if it runs out of memory.

    A broadcast input can be larger than any memory, and only the reference counts before it starts.
    """
    return x.device.type != "cpu" and not (x.numel() > 2**32 and 0 in x.stride())


def _is_within_torchs_limit(x: Tensor) -> bool:
    has_no_limit = x.device.type == "cuda" and not GPU_SEARCH_HAS_LIMIT and _is_for_torch(x)
    return has_no_limit or x.numel() <= large.PIECE


NONZERO = Op(
    "nonzero",
    with_scratch(fallback.nonzero),
    kernel(
        with_scratch(launcher("nonzero", "nonzero")),
        is_worthwhile=lambda x: x.numel() >= thresholds.SEARCH,
    ),
    Implementation(
        "sparse", "torch", 10, with_scratch(sparse.nonzero), _sparse_refuses, _is_sparse
    ),
    Implementation("whole", "torch", 5, torch.nonzero, is_worthwhile=_is_within_torchs_limit),
    Implementation(
        "large",
        "torch",
        4,
        large.nonzero,
        is_worthwhile=lambda x: x.numel() > large.PIECE and _is_for_torch(x),
    ),
    samples=_nonzero_samples,
    cases=_nonzero_cases,
)

MASKED_SELECT = Op(
    "masked_select",
    with_scratch(fallback.masked_select),
    kernel(
        with_scratch(launcher("nonzero", "masked_select")),
        is_worthwhile=lambda x, mask: x.numel() >= thresholds.SEARCH,
    ),
    Implementation(
        "sparse",
        "torch",
        10,
        with_scratch(sparse.masked_select),
        refuses=lambda x, mask: _sparse_refuses(mask),
        is_worthwhile=lambda x, mask: _is_sparse(mask),
    ),
    Implementation(
        "whole",
        "torch",
        5,
        torch.masked_select,
        is_worthwhile=lambda x, mask: _is_for_torch(mask) and _is_within_torchs_limit(mask),
    ),
    Implementation(
        "large",
        "torch",
        4,
        with_scratch(large.masked_select),
        is_worthwhile=lambda x, mask: x.numel() > large.PIECE and _is_for_torch(mask),
    ),
    samples=_select_samples,
    cases=_select_cases,
)


def _hits() -> Any:
    return torch.library.get_ctx().new_dynamic_size()


def _save_mask(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(inputs[1])


def _scatter_gradient(ctx: Any, grad: Tensor) -> Any:
    (mask,) = ctx.saved_tensors
    return grad.new_zeros(mask.shape).masked_scatter(mask, grad), None, None


custom_op(
    "nonzero",
    "(Tensor x, str? backend) -> Tensor",
    lambda x, backend: NONZERO(backend, x.device, x).t().contiguous().t(),  # whoever computed it
    lambda x, backend: x.new_empty((x.dim(), _hits()), dtype=torch.int64).t(),
)
custom_op(
    "masked_select",
    "(Tensor x, Tensor mask, str? backend) -> Tensor",
    lambda x, mask, backend: MASKED_SELECT(backend, x.device, x, mask),
    lambda x, mask, backend: x.new_empty((_hits(),)),
    backward=_scatter_gradient,
    setup_context=_save_mask,
)


@overload
def nonzero(x: Tensor, *, as_tuple: Literal[False] = ..., backend: str | None = ...) -> Tensor: ...
@overload
def nonzero(
    x: Tensor, *, as_tuple: Literal[True], backend: str | None = ...
) -> tuple[Tensor, ...]: ...
@overload
def nonzero(
    x: Tensor, *, as_tuple: bool, backend: str | None = ...
) -> Tensor | tuple[Tensor, ...]: ...
@scriptable.scripted_as(scriptable.nonzero)
def nonzero(
    x: Tensor, *, as_tuple: bool = False, backend: str | None = None
) -> Tensor | tuple[Tensor, ...]:
    """`torch.nonzero` at any size, in bounded temporary memory.

    Returns the `(hits, x.dim())` int64 coordinates in row-major order, or with `as_tuple` one
    tensor for each axis. NaN counts as nonzero and -0.0 does not.

    A large strided input is not copied whole, unless torch's own op does that on a GPU that has
    room and no kernel. A result that cannot be allocated raises torch's out-of-memory error.
    """
    require_tensor("x", x)
    way = how_to_run("nonzero", can_trace=True)
    if way == "stock" or (
        way == "eager" and NONZERO.allows_shortcut(backend) and x.numel() < _SMALL
    ):
        return torch.nonzero(x, as_tuple=True) if as_tuple else torch.nonzero(x)
    x = x[None] if as_tuple and x.dim() == 0 else x
    if way == "traced":
        found: Tensor = torch.ops.tritonsafe.nonzero(x.detach(), backend)
    else:
        found = NONZERO(backend, x.device, x)
    return found.unbind(1) if as_tuple else found


@scriptable.scripted_as(scriptable.masked_select)
def masked_select(x: Tensor, mask: Tensor, *, backend: str | None = None) -> Tensor:
    """`torch.masked_select` at any size, as `nonzero` is. `mask` may be on any device."""
    require_tensor("x", x)
    require_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must have dtype torch.bool, got {mask.dtype}")
    if mask.device != x.device:
        mask = mask.to(x.device)
    way = how_to_run("masked_select", can_trace=True)
    if way == "stock":
        return torch.masked_select(x, mask)
    if mask.shape != x.shape:
        try:
            x, mask = torch.broadcast_tensors(x, mask)
        except RuntimeError as error:
            reraise_interruption(error)
            raise ValueError(
                f"mask must broadcast with x, got shapes {tuple(mask.shape)} and {tuple(x.shape)}"
            ) from None
    if way == "traced":
        selected: Tensor = torch.ops.tritonsafe.masked_select(x, mask, backend)
    elif MASKED_SELECT.allows_shortcut(backend) and x.numel() < _SMALL:
        selected = torch.masked_select(x, mask)
    else:
        selected = MASKED_SELECT(backend, x.device, x, mask)
    return selected

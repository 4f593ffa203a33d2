"""`nonzero` and `masked_select`."""

from __future__ import annotations

from typing import Iterator, Literal, overload

import torch
from torch import Tensor

from tritonsafe._modes import is_capturing, is_plain
from tritonsafe._ops import samples, scriptable
from tritonsafe._ops.arguments import require_tensor
from tritonsafe._registry import Arguments, Implementation, Op, with_scratch
from tritonsafe._triton import launcher
from tritonsafe_kernels.nonzero import fallback, sparse

#: Below this many elements torch is called directly, because no other path repays its set-up.
_SMALL = 2**18

#: torch's CPU `nonzero` makes no temporaries, so it is given anything well below INT_MAX whole.
_WHOLE_ON_CPU = 2**30

#: From this many elements the passes over memory outweigh the launches. Not tuned on a GPU.
_KERNEL_FROM = 2**22


def _nonzero_samples(device: torch.device) -> Iterator[Arguments]:
    yield ((samples.scrambled(5, 7, 131, below=50) == 0).to(device),)
    yield (samples.values(67, 70, device=device).sub(90).relu().t(),)


def _select_samples(device: torch.device) -> Iterator[Arguments]:
    x = samples.values(67, 70, device=device)
    yield x, x > 90


def _sparse_refuses(x: Tensor) -> str | None:
    fits = x.device.type == "cpu" and x.dtype == torch.bool and x.dim() and x.is_contiguous()
    return None if fits else "it takes contiguous bool tensors on the CPU"


def _is_sparse(x: Tensor) -> bool:
    is_candidate = x.numel() >= _SMALL and not _sparse_refuses(x) and is_plain(x)
    return is_candidate and sparse.looks_sparse(x)


NONZERO = Op(
    "nonzero",
    with_scratch(fallback.nonzero),
    _nonzero_samples,
    Implementation(
        *("triton", "triton", 20, with_scratch(launcher("nonzero", "nonzero"))),
        is_worthwhile=lambda x: x.numel() >= _KERNEL_FROM,
    ),
    Implementation(
        "sparse", "torch", 10, with_scratch(sparse.nonzero), _sparse_refuses, _is_sparse
    ),
    Implementation(
        *("whole", "torch", 5, torch.nonzero),
        is_worthwhile=lambda x: x.device.type == "cpu" and x.numel() <= _WHOLE_ON_CPU,
    ),
)

MASKED_SELECT = Op(
    "masked_select",
    with_scratch(fallback.masked_select),
    _select_samples,
    Implementation(
        *("triton", "triton", 20, with_scratch(launcher("nonzero", "masked_select"))),
        is_worthwhile=lambda x, mask: x.numel() >= _KERNEL_FROM,
    ),
    Implementation(
        *("sparse", "torch", 10, with_scratch(sparse.masked_select)),
        refuses=lambda x, mask: _sparse_refuses(mask),
        is_worthwhile=lambda x, mask: _is_sparse(mask),
    ),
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
    """
    require_tensor("x", x)
    if is_capturing() or (NONZERO.allows_shortcut(backend) and x.numel() < _SMALL):
        return torch.nonzero(x, as_tuple=True) if as_tuple else torch.nonzero(x)
    found: Tensor = NONZERO(backend, x.device, x[None] if as_tuple and x.dim() == 0 else x)
    return found.unbind(1) if as_tuple else found


@scriptable.scripted_as(scriptable.masked_select)
def masked_select(x: Tensor, mask: Tensor, *, backend: str | None = None) -> Tensor:
    """`torch.masked_select` at any size. `mask` may be on any device."""
    require_tensor("x", x)
    require_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must have dtype torch.bool, got {mask.dtype}")
    if mask.device != x.device:
        mask = mask.to(x.device)
    if is_capturing():
        return torch.masked_select(x, mask)
    if mask.shape != x.shape:
        try:
            x, mask = torch.broadcast_tensors(x, mask)
        except RuntimeError:
            raise ValueError(
                f"mask must broadcast with x, got shapes {tuple(mask.shape)} and {tuple(x.shape)}"
            ) from None
    if MASKED_SELECT.allows_shortcut(backend) and x.numel() < _SMALL:
        return torch.masked_select(x, mask)
    selected: Tensor = MASKED_SELECT(backend, x.device, x, mask)
    return selected

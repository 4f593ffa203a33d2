"""Indexing across devices."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, kernel
from tritonsafe._dispatch.modes import is_capturing
from tritonsafe._dispatch.registry import Case, Op
from tritonsafe._ops import samples, scriptable, thresholds
from tritonsafe._ops.arguments import as_integer, require_tensor
from tritonsafe._ops.nonzero import nonzero
from tritonsafe._ops.reshape import is_wide
from tritonsafe_kernels.errors import reraise_interruption
from tritonsafe_kernels.index import fallback, keys
from tritonsafe_kernels.layout import empty_with_same_layout

#: A CPU tensor smaller than this is indexed by torch directly, whatever masks the key holds.
_SMALL = 2**27

_CPU = torch.device("cpu")


def _rows(device: torch.device) -> tuple[Tensor, Tensor]:
    rows = torch.arange(37, device="cpu") * 7 % 41
    return samples.values(41, 24, device=device), rows.to(device)


def _index_samples(device: torch.device) -> Iterator[Arguments]:
    x, rows = _rows(device)
    yield x, [0], [rows - 41]


def _put_samples(device: torch.device) -> Iterator[Arguments]:
    x, rows = _rows(device)
    yield x, [0], [rows], -x[:37]


def _gather_samples(device: torch.device) -> Iterator[Arguments]:
    yield _rows(device)[0], 1, samples.scrambled(40, 19, below=24).to(device), device


def _select_samples(device: torch.device) -> Iterator[Arguments]:
    x, rows = _rows(device)
    yield x, 0, rows, device
    if device.type == "cuda":
        yield x.cpu().pin_memory(), 0, rows, device


def _every_other_row(x: Tensor) -> Tensor:
    return (torch.arange(len(x) // 2) * 2).flip(0).to(x.device)


@samples.on_every_layout
def _index_cases(x: Tensor) -> samples.Calls:
    rows = _every_other_row(x)
    return partial(index, x, rows.cpu()), lambda: x[rows]


@samples.on_every_layout
def _put_cases(x: Tensor) -> samples.Calls:
    rows, values = _every_other_row(x), x[: len(x) // 2]
    return (
        lambda backend: index_put_(x.clone(), rows, values.cpu(), backend=backend),
        lambda: x.index_put((rows,), values),
    )


@samples.on_every_layout
def _gather_cases(x: Tensor) -> samples.Calls:
    spread = samples.scrambled(9, x.shape[1], below=len(x)).to(x.device)
    return partial(gather, x, 0, spread), lambda: x.gather(0, spread)


def _select_cases(device: torch.device, full_size: bool) -> Iterator[Case]:
    def calls(x: Tensor) -> samples.Calls:
        rows = _every_other_row(x).to(device)
        return partial(index_select, x, 0, rows, device=device), lambda: x.to(device)[rows]

    yield from samples.on_every_layout(calls)(device, full_size)
    if full_size:
        yield Case(
            "pinned host memory", *calls(samples.scrambled(20_011, 48, below=7).pin_memory())
        )


def _why_unreachable(x: Tensor, dim: int, index: Tensor, device: torch.device) -> str | None:
    if x.device == device or (x.device == _CPU and device.type == "cuda" and x.is_pinned()):
        return None
    return f"x must be on {device} or in pinned memory, and it is on {x.device}"


def _along_op(name: str, **description: Any) -> Op:
    along = kernel(
        launcher("index", name),
        refuses=_why_unreachable,
        is_worthwhile=lambda x, dim, index, device: (
            x.device != device or index.numel() >= thresholds.GATHER
        ),
    )
    return Op(name, getattr(fallback, name), along, **description)


def _why_unwritable(x: Tensor, axes: Any, indices: Any, value: Tensor) -> str | None:
    if x.is_conj() or x.is_neg():
        return "x is a lazily conjugated or negated view"
    if any(step == 0 and size > 1 for size, step in zip(x.shape, x.stride())):
        return "x is expanded, so its elements share memory"
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are on, and repeated indices would race"
    return None


def _put_check_inputs(x: Tensor, axes: Any, indices: Any, value: Tensor) -> Iterator[Arguments]:
    """Which value a repeated index ends up with is not defined, so there all are made equal."""
    wrapped = [index.remainder(x.shape[axis]) for axis, index in zip(axes, indices)]
    places = torch.stack(torch.broadcast_tensors(*wrapped)).flatten(1)
    if places.unique(dim=1).shape != places.shape:
        yield x, axes, indices, empty_with_same_layout(value).fill_(1)


INDEX = Op(
    "index",
    fallback.index,
    kernel(launcher("index", "index"), is_worthwhile=is_wide),
    samples=_index_samples,
    cases=_index_cases,
)
INDEX_PUT = Op(
    "index_put_",
    fallback.index_put_,
    kernel(
        launcher("index", "index_put_"),
        refuses=_why_unwritable,
        is_worthwhile=is_wide,
        check_inputs=_put_check_inputs,
    ),
    samples=_put_samples,
    cases=_put_cases,
    in_place=True,
)
GATHER = _along_op("gather", samples=_gather_samples, cases=_gather_cases)
INDEX_SELECT = _along_op("index_select", samples=_select_samples, cases=_select_cases)


def _is_small_on_cpu(op: Op, x: Tensor, backend: str | None) -> bool:
    """There, torch checks the range itself, and a failed call has no lasting effect."""
    return op.allows_shortcut(backend) and x.device == _CPU and x.numel() < _SMALL


def index(x: Tensor, key: Any, *, backend: str | None = None) -> Tensor:
    """`x[key]`, with the tensors in `key` on any device. The result is on `x`'s device.

    Masks may be of any size. An index out of range raises IndexError, on a GPU too, where torch
    would hit an assert that ends the CUDA context. That check costs a host sync.
    """
    require_tensor("x", x)
    if is_capturing() or _is_small_on_cpu(INDEX, x, backend):
        return x[keys.moved(key, x.device)]
    parts = keys.split(x, key, nonzero)
    if not parts.axes:
        INDEX.require(backend, x.device)
        return x[parts.basic]
    selected: Tensor = INDEX(backend, x.device, x[parts.basic], parts.axes, parts.indices)
    return selected


def index_put_(x: Tensor, key: Any, value: Any, *, backend: str | None = None) -> Tensor:
    """`x[key] = value`, with `value` and the tensors in `key` on any device. Returns `x`.

    An index out of range raises IndexError before anything is written. As in torch, which value a
    repeated index ends up with is not defined.
    """
    require_tensor("x", x)
    if isinstance(value, Tensor) and value.device != x.device:
        value = value.to(x.device)
    # torch would write the rows before an index that is out of range.
    if is_capturing() or (
        _is_small_on_cpu(INDEX_PUT, x, backend) and keys.is_quickly_valid(key, x)
    ):
        x[keys.moved(key, x.device)] = value
        return x

    parts = keys.split(x, key, nonzero)
    if not parts.axes:
        INDEX_PUT.require(backend, x.device)
        x[parts.basic] = value
        return x
    target = x[parts.basic]
    value = _value_to_write(value, target, keys.result_shape(target, parts.axes, parts.indices))
    if x.requires_grad and torch.is_grad_enabled():
        target[(slice(0),) * target.dim()].zero_()  # torch's errors, such as that for a leaf
    INDEX_PUT(backend, x.device, target, parts.axes, parts.indices, value)
    return x


def _value_to_write(value: Tensor | complex, x: Tensor, shape: list[int]) -> Tensor:
    """`value` as a tensor that broadcasts to `shape` and shares no memory with `x`."""
    if not isinstance(value, Tensor):
        cell = x.new_empty(())
        cell[...] = value  # type: ignore[assignment]
        return cell
    if value.dtype != x.dtype and value.dim():
        raise TypeError(f"value must have x's dtype, {x.dtype}, got {value.dtype}")
    value = value.to(x.dtype)
    while value.dim() > len(shape) and value.shape[0] == 1:
        value = value[0]
    sizes = zip(reversed(value.shape), reversed(shape))
    if value.dim() > len(shape) or any(size not in (1, room) for size, room in sizes):
        raise ValueError(f"value must broadcast to {tuple(shape)}, got shape {tuple(value.shape)}")
    return value.clone() if keys.may_overlap(value, x) else value


def _resolve_dim_and_device(
    x: Tensor, dim: int, index: Tensor, device: Any
) -> tuple[int, torch.device]:
    rank = max(x.dim(), 1)
    if not -rank <= as_integer("dim", dim) < rank:
        raise IndexError(f"dim must be from {-rank} to {rank - 1}, got {dim}")
    if index.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"index must have dtype torch.int64 or torch.int32, got {index.dtype}")
    # Allocating turns "cuda" into the current GPU, so that devices compare equal.
    return dim % rank, x.device if device is None else torch.empty(0, device=device).device


def _try_torch(op: Op, x: Tensor, dim: int, index: Tensor, device: Any, backend: Any) -> Any:
    """torch's own result where that is right and quick, else None."""
    require_tensor("x", x)
    require_tensor("index", index)
    stock = torch.gather if op is GATHER else torch.index_select
    if is_capturing():
        result = stock(x, dim, index.to(x.device))
        return result if device is None else result.to(device)
    stays = device is None or device in (_CPU, "cpu")
    if op.allows_shortcut(backend) and stays and x.device == index.device == _CPU:
        try:  # `ignoring` would slow every small call
            return stock(x, dim, index)
        except (RuntimeError, IndexError, TypeError) as error:  # explained by the caller
            reraise_interruption(error)
    return None


@scriptable.scripted_as(scriptable.gather)
def gather(
    x: Tensor,
    dim: int,
    index: Tensor,
    *,
    device: torch.device | str | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.gather` with `index` on any device. The result is on `device`, by default `x`'s.

    An index out of range raises IndexError, on a GPU too. If `x` is pinned and `device` is a GPU,
    the kernel reads only the elements asked for, straight from host memory.
    """
    result: Tensor | None = _try_torch(GATHER, x, dim, index, device, backend)
    if result is not None:
        return result
    dim, device = _resolve_dim_and_device(x, dim, index, device)
    source, chosen = (given if given.dim() else given[None] for given in (x, index))
    if index.numel() == 0:
        return source.flatten()[:0].reshape(index.shape).to(device)
    sizes = enumerate(zip(chosen.shape, source.shape))
    if chosen.dim() != source.dim() or any(size > room for i, (size, room) in sizes if i != dim):
        raise ValueError(
            f"index must have x's rank, and be no larger than x except along dim {dim}, got "
            f"shapes {tuple(index.shape)} and {tuple(x.shape)}"
        )
    gathered: Tensor = GATHER(backend, device, source, dim, chosen, device)
    return gathered if index.dim() else gathered[0]


@scriptable.scripted_as(scriptable.index_select)
def index_select(
    x: Tensor,
    dim: int,
    index: Tensor,
    *,
    device: torch.device | str | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.index_select` across devices, as `gather` is."""
    result: Tensor | None = _try_torch(INDEX_SELECT, x, dim, index, device, backend)
    if result is not None:
        return result
    dim, device = _resolve_dim_and_device(x, dim, index, device)
    if index.dim() > 1 or (x.dim() == 0 and index.numel() != 1):
        expected = "have one axis" if x.dim() else "have one element, because x is a scalar"
        raise ValueError(f"index must {expected}, got shape {tuple(index.shape)}")
    source, chosen = (given if given.dim() else given[None] for given in (x, index))
    selected: Tensor = INDEX_SELECT(backend, device, source, dim, chosen, device)
    return selected if x.dim() else selected[0]

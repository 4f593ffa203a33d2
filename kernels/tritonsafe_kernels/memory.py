"""Allocating results."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe_kernels.errors import is_out_of_memory

#: From this many elements the byte count can overflow, and torch 1.10 then allocates too little.
_TOO_MANY = 2**59


class _State(threading.local):
    shared = False


_state = _State()


@contextlib.contextmanager
def sharing(shared: bool) -> Iterator[None]:
    """Within this, results on the CPU are allocated in shared memory."""
    before, _state.shared = _state.shared, shared
    try:
        yield
    finally:
        _state.shared = before


def is_sharing() -> bool:
    return _state.shared


def _shared(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As the default collate does it: `share_memory_` would copy a first allocation."""
    x: Any = torch.empty(0, dtype=dtype, device="cpu")
    storage = getattr(x, "_typed_storage", x.storage)()._new_shared(math.prod(shape))
    return x.set_(storage).view(tuple(shape))  # type: ignore[no-any-return]


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, with an error that says which result does not fit.

    The error keeps torch's type and text, because frameworks retry on them.
    """
    try:
        if math.prod(shape) >= _TOO_MANY:
            raise RuntimeError("That is out of memory on any machine.")
        if _state.shared and device.type == "cpu" and 0 not in shape:
            return _shared(shape, dtype)
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    except RuntimeError as error:
        if not is_out_of_memory(error):  # such as an earlier assert on a GPU
            raise
        size = math.prod(shape) * torch.empty(0, dtype=dtype).element_size()
        raise type(error)(
            f"cannot allocate the result: shape {tuple(shape)} of {dtype} takes "
            f"{size / 2**30:,.1f} GiB on {device}. {error}"
        ) from None


def unfilled(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """For a kernel that writes all of it. With `deterministic=True`, `empty` launches a fill."""
    if not torch.are_deterministic_algorithms_enabled():
        return like.new_empty(shape, dtype=dtype)
    x: Any = like.new_empty(0, dtype=dtype)
    storage = torch.UntypedStorage(math.prod(shape) * x.element_size(), device=like.device)
    return x.set_(storage, 0, shape)  # type: ignore[no-any-return]

"""Launching a kernel, and letting the caller see which of its compiled variants is about to run."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any, Callable, Iterator, Tuple

import torch
from torch import Tensor

Variant = Tuple[Any, ...]


class _State(threading.local):
    watcher: Callable[[Variant], None] | None = None


_state = _State()

#: The launches that are known not to abort the compiler.
_precompiled: set[Variant] = set()


@contextlib.contextmanager
def watched_by(watcher: Callable[[Variant], None]) -> Iterator[None]:
    """Within this, `watcher` is told each launch's variant first, and may raise to prevent it."""
    before, _state.watcher = _state.watcher, watcher
    try:
        yield
    finally:
        _state.watcher = before


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **constants: Any) -> None:
    """Run `kernel`. Its compile-time constants and Triton's options are passed by keyword.

    Triton compiles a variant for each set of those, of the tensors' dtypes and alignments, and of
    the arguments that are None. Our kernels ask it not to specialise on integers.
    """
    kinds = [(x.dtype, x.data_ptr() % 16 == 0) if isinstance(x, Tensor) else type(x) for x in args]
    variant = (kernel.fn.__name__, *kinds, *constants.items())
    if _state.watcher is not None:
        _state.watcher(variant)
    # Nothing is to be fused. Triton 2.1 has no such option: see `rounding.py`.
    if not sys.modules["triton"].__version__.startswith("2.1."):
        constants["enable_fp_fusion"] = False
    if device.type != "cuda":
        kernel[(programs,)](*args, **constants)
        return
    is_64_bit = [x.bit_length() > 31 for x in args if type(x) is int]  # which Triton compiles anew
    key = (device, kernel.fn, variant, *is_64_bit)
    # Triton launches on the current GPU, wherever its arguments are.
    with torch.cuda.device(device):
        if key not in _precompiled:
            from tritonsafe_kernels.precompile import precompile  # it imports Triton

            precompile(kernel, args, constants)
            _precompiled.add(key)
        kernel[(programs,)](*args, **constants)

"""The process that `precompile.py` starts. It compiles for a GPU that it never opens.

Requests come pickled on stdin. Each is answered by a line on stdout, after whatever Triton prints.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import pickle
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton

COMPILED, RAISED = "tritonsafe compiled it", "tritonsafe caught: "

#: The worker leaves after this long with no request, or on one request.
_IDLE_SECONDS, _COMPILE_SECONDS = 20, 120


class Pointer(NamedTuple):
    """Stands for a tensor argument."""

    dtype: torch.dtype
    is_aligned: bool


class Request(NamedTuple):
    module: str
    kernel: str
    args: list[Any]
    constants: dict[str, Any]
    #: Triton's `GPUTarget`.
    target: Any


def _argument(stand_in: Any) -> Any:
    if not isinstance(stand_in, Pointer):
        return stand_in
    x = torch.empty(2, dtype=stand_in.dtype)
    return x if stand_in.is_aligned else x[1:]


def _compile(request: Request) -> None:
    driver = SimpleNamespace(
        get_current_target=lambda: request.target,
        get_current_device=lambda: str(request.target),  # the key of Triton's compiled kernels
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernel = getattr(importlib.import_module(request.module), request.kernel)
    kernel.run(*map(_argument, request.args), grid=(1,), warmup=True, **request.constants)


def main() -> None:
    with contextlib.suppress(ImportError):  # Windows
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort leaves no file in the project
    faulthandler.disable()  # its traceback would follow the compiler's own last words
    with open(os.devnull, "w") as nowhere, contextlib.suppress(EOFError):
        while True:
            faulthandler.dump_traceback_later(_IDLE_SECONDS, exit=True, file=nowhere)
            request = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(_COMPILE_SECONDS, exit=True, file=nowhere)
            try:
                _compile(request)
                answer = COMPILED
            except Exception as error:
                answer = RAISED + " ".join(f"{type(error).__name__}: {error}".split())[:400]
            print(f"\n{answer}", flush=True)

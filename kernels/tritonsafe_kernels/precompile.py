"""Compiling each kernel in another process first, since Triton's compiler can abort its own.

LLVM does that for a GPU that is newer than the installed Triton. The worker in `compile_worker.py`
leaves what it compiles in Triton's cache, where the real launch finds it. A note beside it spares
later runs the worker.
"""

from __future__ import annotations

import atexit
import hashlib
import multiprocessing.spawn
import os
import pickle
import subprocess
import sys
import threading
from typing import Any, Mapping, Sequence

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from tritonsafe_kernels.compile_worker import COMPILED, RAISED, Pointer, Request
from tritonsafe_kernels.errors import CompilerCrash

#: Triton 2 cannot compile without its GPU, and so has no worker. It will have no more releases, and
#: this is the newest GPU that they know.
_NEWEST_FOR_TRITON_2 = (9, 0)

_NOTE = "tritonsafe-compiled"
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from tritonsafe_kernels.compile_worker import main; main()"
)


def precompile(kernel: Any, args: Sequence[Any], constants: Mapping[str, Any]) -> None:
    """Raise unless this process can safely compile the launch for the current GPU."""
    if not isinstance(kernel, triton.JITFunction):  # the interpreter compiles nothing
        return
    if triton.__version__.startswith("2."):
        major, minor = torch.cuda.get_device_capability()
        if (major, minor) > _NEWEST_FOR_TRITON_2:
            raise CompilerCrash(f"Triton {triton.__version__} is older than sm_{major}{minor}")
        return
    target = triton.runtime.driver.active.get_current_target()
    stand_ins = [_stand_in(x) for x in args]
    request = Request(kernel.fn.__module__, kernel.fn.__name__, stand_ins, dict(constants), target)
    # Nightly builds share a version, so the installation's time tells them apart.
    build = triton.__version__, triton.__file__, os.stat(triton.__file__).st_mtime
    key = repr((build, kernel.cache_key, request))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if not cache.get_file(_NOTE):
        _compile_in_worker(request)
        cache.put(key, _NOTE, binary=False)


def _stand_in(argument: Any) -> Any:
    """Only what the compiler sees of it. Our kernels do not specialise on a number's value."""
    if isinstance(argument, Tensor):
        return Pointer(argument.dtype, argument.data_ptr() % 16 == 0)
    if type(argument) is int:
        return 2**40 + 3 if argument.bit_length() > 31 else 3
    return 0.5 if isinstance(argument, float) else argument


class _Worker:
    def __init__(self) -> None:
        python = multiprocessing.spawn.get_executable()
        if not python or getattr(sys, "frozen", False):  # that would start the user's program again
            raise CompilerCrash("there is no Python in which to try Triton's compiler")
        # The reading end stays open here too, so that writing to a dead worker raises no SIGPIPE.
        self._reader, self._writer = os.pipe()
        self._process = subprocess.Popen(
            [os.fsdecode(python), "-c", _START, *map(str, sys.path)],
            stdin=self._reader,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "TRITONSAFE_DISABLE": "1", "CUDA_VISIBLE_DEVICES": "-1"},
            start_new_session=True,  # a Ctrl-C that the job handles must not look like a crash
        )

    def compile(self, request: Request) -> None:
        os.write(self._writer, pickle.dumps(request))
        printed = []
        for line in self._process.stdout or ():
            text = line.decode(errors="replace").strip()
            if text == COMPILED:
                return
            if text.startswith(RAISED):
                raise RuntimeError(text[len(RAISED) :])
            if text:
                printed.append(text)
        status, arch = self._process.wait(), request.target.arch
        cause = printed[-1][:200] if printed else f"exit status {status}"
        gpu = f"sm_{arch}" if isinstance(arch, int) else arch
        raise CompilerCrash(f"Triton {triton.__version__} dies compiling for {gpu} ({cause})")

    def close(self) -> None:
        with self._process:
            self._process.kill()
        os.close(self._reader)
        os.close(self._writer)


_worker: _Worker | None = None
_lock = threading.Lock()


def _compile_in_worker(request: Request) -> None:
    global _worker
    with _lock:
        while True:
            is_new = _worker is None
            _worker = _worker or _Worker()
            try:
                return _worker.compile(request)
            except BaseException as error:
                _close_worker()
                # An older worker may only have left for lack of work.
                if is_new or not isinstance(error, CompilerCrash):
                    raise


@atexit.register
def _close_worker() -> None:
    global _worker
    worker, _worker = _worker, None
    if worker:
        worker.close()

"""Runs the PTX that Triton emits on the CPU, with every access to memory checked.

`translate.py` turns a kernel into C for the machine in `machine.h`, and gcc builds it. That tests
everything down to PTX. It says nothing of ptxas, of time, or of blocks that really run at once.
It takes the PTX for sm_80 and sm_90, and has never been compared with hardware.
"""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import math
import os
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple, Optional

import numpy as np
import torch

from support.faults import KernelFault, Unsupported, addresses_taken
from support.ptx.translate import translate

ORDERS = ("forward", "reversed", "shuffled")

_HEADER = Path(__file__).with_name("machine.h")
_GCC = "gcc -O1 -ffp-contract=off -fwrapv -fno-strict-aliasing -Wno-overflow -shared -fPIC"


class Launch(NamedTuple):
    name: str
    ptx: str
    #: By block and warp, the PTX instructions of the busiest lane, predicated ones included.
    instructions: np.ndarray
    #: Global bytes, summed over threads. An atomic is a write.
    read: int
    written: int


class _Job(ctypes.Structure):
    _fields_ = (
        ("arrays", ctypes.c_void_p * 6),
        ("sizes", ctypes.c_uint64 * 8),
        ("traffic", ctypes.c_uint64 * 2),
        ("statement", ctypes.c_uint64),
        ("block", ctypes.c_uint64),
        ("thread", ctypes.c_uint64),
        ("fault", ctypes.c_char * 128),
    )


@functools.lru_cache(maxsize=None)
def _build(ptx):
    program = translate(ptx)
    digest = hashlib.sha256(repr((program.source, _HEADER.read_text(), _GCC)).encode()).hexdigest()
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache")
    library = cache / "ptx_runner" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built = Path(folder, library.name)
            command = [*_GCC.split(), f"-I{_HEADER.parent}", f"-o{built}", "-xc", "-", "-lm"]
            if subprocess.run(command, input=program.source, text=True).returncode:
                raise Unsupported("gcc refused the translation")
            built.replace(library)
    return program, ctypes.PyDLL(str(library))  # holds the GIL, since the machine is static


def _as_param(value, kind):
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if kind in ("f32", "b32", "u32") and isinstance(value, float):
        return struct.unpack("I", ctypes.c_float(value))[0]
    if isinstance(value, int) and kind[0] != "f":
        return value
    raise Unsupported(f"{value!r} as a parameter of type {kind}")


@dataclasses.dataclass
class Gpu:
    #: The order of the blocks in a grid, the warps in a block and the lanes in a warp.
    order: str = "shuffled"
    #: From the number of blocks to those to run, which makes offsets past 2^32 quick to reach.
    blocks: Optional[Callable] = None
    #: A thread that executes more instructions than this is in an endless loop.
    patience: int = 10**8
    launches: list = dataclasses.field(default_factory=list)

    def _ordered(self, items):
        items = np.asarray(items) if not isinstance(items, int) else np.arange(items)
        shuffled = np.random.default_rng(len(self.launches)).permutation(items)
        return {"forward": items, "reversed": items[::-1], "shuffled": shuffled}[self.order]

    def execute(self, kernel, grid, args, reachable=()):
        """Run a `drivers.Kernel`. It may reach its arguments, and the spans in `reachable`."""
        program, library = _build(kernel.asm["ptx"])
        with addresses_taken() as spans:  # the parameters after `args` are Triton's scratch: null
            params = [*map(_as_param, [*args, 0, 0], program.param_types)]
        if not len(args) <= len(params) == len(program.param_types):
            raise Unsupported(f"{len(args)} arguments for parameters {program.param_types}")
        spans = sorted(spans.union(reachable))
        blocks = self._ordered(self.blocks(math.prod(grid)) if self.blocks else math.prod(grid))
        executed = np.zeros((len(blocks), kernel.warps), np.int64)
        tables = params, spans, blocks, self._ordered(kernel.warps), self._ordered(32), executed
        arrays = [np.ascontiguousarray(table, np.int64) for table in tables]
        sizes = len(spans), len(blocks), *(*grid, 1, 1)[:3], kernel.warps, kernel.shared_bytes
        job = _Job(tuple(array.ctypes.data for array in arrays), (*sizes, self.patience))
        if library.run(ctypes.byref(job)):
            where = f"{kernel.name}, block {job.block}, thread {job.thread}"
            statement = program.statements[job.statement]
            raise KernelFault(f"{job.fault.decode()} in {where}: {statement}")
        self.launches.append(Launch(kernel.name, kernel.asm["ptx"], executed, *job.traffic))


@contextlib.contextmanager
def simulating(target="sm_90", check_arguments=lambda kernel, arguments: None, **options):
    """Within this, Triton compiles each launch for `target`, and a `Gpu(**options)` runs it.

    `check_arguments(kernel, arguments)` is called first.
    """
    from support.drivers import compiling_for

    gpu = Gpu(**options)

    def execute(kernel, grid, args):
        check_arguments(kernel, args)
        gpu.execute(kernel, grid, args, reachable)
        reachable.clear()

    with addresses_taken() as reachable, compiling_for(target, execute):
        yield gpu

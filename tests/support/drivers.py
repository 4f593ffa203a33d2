"""Triton's own launch path, from 2.1 on, for a GPU that is not here.

Triton binds and specialises the arguments, looks in its cache and compiles, as it would for a real
launch. Only the driver, and the C stub that would call it, are replaced. This cannot share a process
with the interpreter.
"""

import contextlib
import functools
import inspect
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton

from support.features import triton_version


class Kernel(NamedTuple):
    name: str
    #: The compiler's stages, such as "ttir" and "ptx".
    asm: dict
    warps: int
    shared_bytes: int
    #: The arguments that were compiled in: by name, number or path, as versions differ.
    constants: dict


def _triton_2_1_and_2_2(target):
    compiler = sys.modules["triton.compiler.compiler"]
    number = int(target[3:])

    def compile(function, **options):
        metadata, asm = stock_compile(function, **options, cc=number)
        return Kernel(
            function.__name__, asm, metadata["num_warps"], metadata["shared"], options["constants"]
        )

    stock_compile = compiler.compile
    patches = [
        mock.patch.object(sys.modules["triton.compiler"], "compile", compile),
        mock.patch.object(compiler, "make_stub"),
        mock.patch.object(compiler, "CompiledKernel", lambda _, stub, *built: built),
    ]
    where = {"device": target, "device_type": "cuda", "num_stages": 3}
    return patches, lambda function, *args, **options: function.run(*args, **where, **options)


def _triton_2_3(target):
    compiler = sys.modules["triton.compiler.compiler"]

    def kernel(source, path):
        metadata, path = json.loads(Path(path).read_text()), Path(path)
        asm = {stage: path.with_suffix(f".{stage}").read_text() for stage in ("ttir", "ptx")}
        asm["cubin"] = path.with_suffix(".cubin").read_bytes()
        return Kernel(source.name, asm, metadata["num_warps"], metadata["shared"], source.constants)

    driver = _driver(target, ("cuda", int(target[3:])))
    patches = [
        mock.patch.object(sys.modules["triton.runtime.jit"], "driver", driver),
        mock.patch.object(compiler.CUDABackend, "make_launcher_stub", lambda _, source, __: source),
        mock.patch.object(compiler, "CompiledKernel", kernel),
    ]
    return patches, triton.JITFunction.run


def _triton_3(target):
    from triton.backends.compiler import GPUTarget

    def build(*args, **options):
        built = triton.JITFunction.run(*args, **options)
        sizes = built.metadata.num_warps, built.metadata.shared
        return Kernel(built.name, built.asm, *sizes, built.src.constants)

    is_nvidia = target.startswith("sm_")
    gpu = GPUTarget("cuda", int(target[3:]), 32) if is_nvidia else GPUTarget("hip", target, 64)
    config = triton.runtime.driver
    slot = "_active" if hasattr(config, "_active") else "active"
    patches = [
        mock.patch.dict(vars(config), {slot: _driver(target, gpu)}),
        mock.patch.object(torch.version, "hip", None if is_nvidia else "6.2"),
    ]
    return patches, build


def _driver(name, target):
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: name,
        get_current_stream=lambda device: 0,
    )


@contextlib.contextmanager
def compiling_for(target, on_launch):
    """Within this, each launch is compiled for `target`, such as "sm_90" or "gfx942".

    Then `on_launch(kernel, grid, arguments)` is called, with the arguments that were not compiled in.
    """
    version = triton_version()
    prepare = (
        _triton_3 if version >= (3,) else _triton_2_3 if version >= (2, 3) else _triton_2_1_and_2_2
    )
    patches, build = prepare(target)

    def launch(function, grid, *args, **keywords):
        kernel = build(function, *args, grid=grid, warmup=True, **keywords)
        named = {name: keywords[name] for name in function.arg_names if name in keywords}
        bound = inspect.signature(function.fn).bind(*args, **named).arguments.items()
        folded = kernel.constants.keys()
        values = [value for i, (name, value) in enumerate(bound) if not folded & {name, i, (i,)}]
        on_launch(kernel, grid, values)

    def subscript(function, grid):
        return functools.partial(launch, function, grid)

    with contextlib.ExitStack() as stack:
        for patch in (*patches, mock.patch.object(triton.JITFunction, "__getitem__", subscript)):
            stack.enter_context(patch)
        yield

"""Compiling the launches that the real launchers make, for GPUs that are not here.

A hand-written signature would lose the alignment that decides how wide the loads are. This cannot
share a process with the interpreter.
"""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@contextlib.contextmanager
def compiling_for(name):
    """Yields a list that gains each launch's compiled kernel. Nothing is executed."""
    kernels, stock_run = [], triton.JITFunction.run

    def run(self, *args, warmup, **kwargs):
        kernels.append(stock_run(self, *args, warmup=True, **kwargs))

    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[name],
        get_current_device=lambda: name,
        get_current_stream=lambda device: 0,
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(triton.JITFunction, "run", run))
        # Counts that no kernel has written then say that there is something to emit.
        stack.enter_context(mock.patch.object(torch, "empty", torch.ones))
        yield kernels


def facts(kernel):
    """What can be read from a compiled kernel, as plain data."""
    if "ptx" in kernel.asm:
        assembly = kernel.asm["ptx"]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cubin").write_bytes(kernel.asm["cubin"])
            command = [
                triton.knobs.nvidia.cuobjdump.path,
                "-res-usage",
                Path(folder, "kernel.cubin"),
            ]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers = re.search(r"REG:(\d+)", usage)[1]
        spills = re.findall(r"(?:STACK|LOCAL):(\d+)", usage)
        wide = r"\.global(?:\.\w+)*\.(?:v4\.[bfu]32|v2\.[bfu]64|v8\.[bfu]32|v4\.[bfu]64)"
        wide_loads, wide_stores = (
            re.findall(f"ld{wide}", assembly),
            re.findall(f"st{wide}", assembly),
        )
    else:
        assembly = kernel.asm["amdgcn"]
        registers = re.search(r"\.vgpr_count:\s+(\d+)", assembly)[1]
        spills = re.findall(
            r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size):\s+(\d+)", assembly
        )
        wide_loads, wide_stores = (
            re.findall(f"_{verb}_dwordx4 v", assembly) for verb in ("load", "store")
        )
    assert spills
    return {
        "name": kernel.name,
        "hash": kernel.hash,
        "registers": int(registers),
        "spills": sum(map(int, spills)),
        "wide_loads": len(wide_loads),
        "wide_stores": len(wide_stores),
        "float_ops": sorted(set(re.findall(r"\b(?:div|fma|mad|rcp)(?:\.\w+)*\.f32\b", assembly))),
        "narrow_multiplies": len(
            re.findall(r"arith\.muli .* : (?:tensor<\w*x)?i32", kernel.asm["ttir"])
        ),
    }

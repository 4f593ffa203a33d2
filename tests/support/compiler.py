"""Compiling the launches that the real launchers make, and reading the result.

A hand-written signature would lose the alignment that decides how wide the loads are.
"""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton

from support.drivers import compiling_for


@contextlib.contextmanager
def compiled_kernels(target):
    """Yields a list that gains each launch's compiled kernel. Nothing is executed."""
    kernels = []
    with compiling_for(target, lambda kernel, grid, arguments: kernels.append(kernel)):  # noqa: SIM117
        # Counts that no kernel has written then say that there is something to emit.
        with mock.patch.object(torch, "empty", torch.ones):
            yield kernels


def facts(kernel):
    """What can be read from a compiled kernel, as plain data."""
    if "ptx" in kernel.asm:
        assembly = kernel.asm["ptx"]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cubin").write_bytes(kernel.asm["cubin"])
            command = [
                next(Path(triton.__file__).parent.rglob("bin/cuobjdump")),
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
        "registers": int(registers),
        "spills": sum(map(int, spills)),
        "wide_loads": len(wide_loads),
        "wide_stores": len(wide_stores),
        "float_ops": sorted(set(re.findall(r"\b(?:div|fma|mad|rcp)(?:\.\w+)*\.f32\b", assembly))),
        "narrow_multiplies": len(
            re.findall(r"arith\.muli .* : (?:tensor<\w*x)?i32", kernel.asm["ttir"])
        ),
    }

"""float32 arithmetic that rounds as torch's separate ops do, on every Triton.

Left alone, the compiler fuses a multiply into the next add and makes `/` approximate. On NVIDIA its
exact divide flushes subnormal numbers to zero before Triton 3.6, and in 2.1 so do its maximum and
minimum.
"""

import re
from typing import Any

import torch
import triton
import triton.language as tl

_VERSION = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))

if _VERSION >= (2, 2):

    @triton.jit
    def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return a * b  # `launch` turns fusing off

else:
    # It cannot turn fusing off, has no inline assembly, and its math library flushes subnormal
    # numbers. But it will call LLVM's intrinsics as if they were that library's functions.
    def _intrinsic(name: str) -> Any:
        def call(a: tl.tensor, b: tl.tensor, _builder: Any = None) -> tl.tensor:
            symbols = {(tl.float32, tl.float32): (name, tl.float32)}
            library = "libdevice", tl.math.libdevice_path()
            return tl.core.extern_elementwise(*library, [a, b], symbols, True, _builder=_builder)

        call.__module__ = "triton.language"  # a kernel may call no other plain function
        return tl.core.extern(call)

    multiply = _intrinsic("llvm.nvvm.mul.rn.f")


if _VERSION >= (3, 6) or torch.version.hip:

    @triton.jit
    def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return tl.div_rn(a, b)

elif _VERSION >= (2, 2):

    @triton.jit
    def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return tl.inline_asm_elementwise(
            "div.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1
        )

else:
    divide = _intrinsic("llvm.nvvm.div.rn.f")


# What these two do with NaN depends on the version.
if _VERSION >= (2, 2):

    @triton.jit
    def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return tl.maximum(a, b)

    @triton.jit
    def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return tl.minimum(a, b)

else:
    larger, smaller = _intrinsic("llvm.maxnum.f32"), _intrinsic("llvm.minnum.f32")

"""The product of coefficients and prototypes on a CPU, with stock's bits in less time.

A matrix product may round by its shapes, so those stay stock's. But torch gets a large tensor from
the system in small pages, which takes longer than the product. NumPy asks for huge pages.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import is_plain
from tritonsafe_plugins.common.counting import is_autocast

#: That of torch's own tensors. A BLAS may round by it.
_ALIGNMENT = 64


def empty_floats(shape: Sequence[int]) -> Tensor:
    """float32, on the CPU."""
    size = 4 * math.prod(shape)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size].view(np.float32).reshape(shape))


def is_plain_float32(*tensors: Tensor) -> bool:
    """Whether torch would multiply them on a CPU, and in that type."""
    are_float32 = all(x.device.type == "cpu" and x.dtype == torch.float32 for x in tensors)
    return are_float32 and all(map(is_plain, tensors)) and not is_autocast("cpu")


class Product(torch.autograd.Function):
    """`torch.bmm`, of tensors that are `is_plain_float32`."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return torch.bmm(left, right, out=empty_floats((*left.shape[:2], right.shape[2])))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        needs_left, needs_right = ctx.needs_input_grad
        of_right = left.transpose(1, 2).bmm(gradient) if needs_right else None
        return gradient.bmm(right.transpose(1, 2)) if needs_left else None, of_right

"""A kernel that shows the dynamic-k assigner's estimates."""

import torch
import triton
import triton.language as tl

from tritonsafe_kernels.dynamic_k.estimates import distance_cost, exp, log
from tritonsafe_kernels.launching import launch


@triton.jit
def _kernel(values, WHICH: tl.constexpr):
    own = values + tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(own)
    if WHICH == 0:
        x = log(x)
    elif WHICH == 1:
        x = exp(x)
    else:
        x = distance_cost(x, x - x, x - x + 8.0, 3.0)
    tl.store(own, x)


def estimate(x, name):
    found, which = x.to(torch.float32, copy=True), ["log", "exp", "distance"].index(name)
    launch(_kernel, len(x) // 128, x.device, found, WHICH=which)
    return found

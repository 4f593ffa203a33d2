import torch

from launches import ones
from tritonsafe_kernels.block_cost import fallback, kernel


def costs(dtype, *rules):
    def call(n):
        given = ones(3, n * 9, 4, dtype=dtype), ones(n, 4), ones(n).long(), ones(n, n * 9)
        kernel.costs(fallback.Batch(*given), fallback.Rules(n, 2, *rules))

    return call


LAUNCHES = {
    "block cost, strided": costs(torch.float32, "floors", 1e-7, True, 2),
    "block cost, strided float16": costs(torch.float16, "yolo", 1e-7),
}

KERNELS_PER_CALL = 1

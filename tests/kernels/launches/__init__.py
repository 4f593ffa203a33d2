"""One module for each family of kernels, with the calls that `compile_all.py` compiles.

Its `LAUNCHES` are functions of a size: a number of boxes, or the side of an image. Each launches
`KERNELS_PER_CALL` kernels: one number, or one for each name.
"""

import torch


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)

import torch

from launches import ones
from tritonsafe_kernels.reshape import kernel as reshape

KERNELS_PER_CALL = 1

LAUNCHES = {
    "reshape": lambda n: reshape.reshape(ones(n + 1, 3, 64).transpose(0, 1), (3 * n + 3, 64)),
    "reshape strided": lambda n: reshape.reshape(
        ones(n + 1, 3, dtype=torch.half).t(), (3 * n + 3,)
    ),
}

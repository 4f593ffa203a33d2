import torch

from launches import ones
from tritonsafe_kernels.stack import kernel as stack

KERNELS_PER_CALL = 1

LAUNCHES = {
    "stack": lambda n: stack.stack([ones(n, 4), ones(1, 4)], (n, 4), 0),
    "stack images": lambda n: stack.stack([ones(3, n, n, dtype=torch.uint8)] * n, (3, 48, 48), 0),
    "pack": lambda n: stack.pack([ones(n, 5, dtype=torch.int64), ones(3, 5, dtype=torch.int64)]),
}

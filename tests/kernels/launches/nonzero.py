import torch

from launches import ones
from tritonsafe_kernels.nonzero import kernel as nonzero

SCRATCH = 2**28

KERNELS_PER_CALL = 2

LAUNCHES = {
    "nonzero": lambda n: nonzero.nonzero(ones(3, n, n, dtype=torch.bool), SCRATCH),
    "nonzero float": lambda n: nonzero.nonzero(ones(n * n), SCRATCH),
    "nonzero unpacked": lambda n: nonzero.nonzero(ones(n, n, dtype=torch.bool), 0),
    "nonzero strided": lambda n: nonzero.nonzero(ones(n + 1, 3, 2).transpose(0, 2), SCRATCH),
    "masked_select": lambda n: nonzero.masked_select(ones(n, n), ones(n, n) > 0, SCRATCH),
}

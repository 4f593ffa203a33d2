from unittest import mock

import torch

from launches import ones
from tritonsafe_kernels.masks import kernel

SCRATCH = 2**28


def overlaps(n):
    kernel.overlaps(ones(n, n, n + 1, dtype=torch.bool), ones(3, n, n + 1), SCRATCH)


def runs(n):
    """No kernel runs here, so each column is given one run."""
    with mock.patch.object(torch.Tensor, "cumsum_", lambda x, _: torch.arange(len(x))):
        list(kernel._pieces(ones(3, n, n + 1, dtype=torch.bool), SCRATCH))


LAUNCHES = {"mask overlaps, strided": overlaps, "mask runs, strided": runs}

KERNELS_PER_CALL = {"mask overlaps, strided": 3, "mask runs, strided": 2}

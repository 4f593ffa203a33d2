import torch

from launches import ones
from tritonsafe_kernels.index import kernel as index

CPU = torch.device("cpu")


def rows(count):
    return torch.zeros(count, dtype=torch.int64)


KERNELS_PER_CALL = 1

LAUNCHES = {
    "index": lambda n: index.index(ones(n, 4), [0], [rows(n + 1)]),
    "index_put_": lambda n: index.index_put_(ones(n, 4), [0], [rows(n + 1)], ones(n + 1, 4)),
    "index_select": lambda n: index.index_select(ones(n, 4), 0, rows(n + 1), CPU),
    "gather strided": lambda n: index.gather(ones(n, 4), 0, rows(2 * n + 2).view(-1, 2), CPU),
}

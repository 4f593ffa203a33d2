import torch

from launches import ones
from tritonsafe_kernels.pairs import kernel as pairs


def finding(columns):
    return lambda n: pairs.box_pairs(ones(2, n, 4), ones(1, n * 9, columns), -1.0)


def listed(n):
    return ones(n * 9, dtype=torch.int64), ones(n * 9)


KERNELS_PER_CALL = {"box_pairs points": 3, "box_pairs boxes": 3, "top_pairs": 1, "best_pairs": 2}

LAUNCHES = {
    "box_pairs points": finding(2),
    "box_pairs boxes": finding(4),
    "top_pairs": lambda n: pairs.top_pairs(*listed(n), n, n),
    "best_pairs": lambda n: pairs.best_pairs(*listed(n), n),
}

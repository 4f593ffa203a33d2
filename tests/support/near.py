"""A small framework of our own, and a `Substitute` for it. `tests/patches/conftest.py` loads it."""

import math
import weakref

import torch

from support.compare import assert_same
from tritonsafe.plugin import Substitute

SOURCE = '''
LIMIT = 3

def distances(a, b, shift=0, *, most=1000):
    return (a[:, None] - b).abs() + shift * (a[:, None] > 9) + 9 * (b * 2 > most)

def near(a, b):
    """How many of b are near each of a."""
    found = distances(a, b) < LIMIT
    return found.sum(1)
'''
A, B = torch.arange(40), torch.arange(100)


class Near(Substitute):
    op, least_bytes = "near", 1000

    def __init__(self, function, room=math.inf):
        self.function, self.room, self.ran = function, room, []

    def code(self):
        return {"near": self.function}

    def stock(self, a, b):
        self.ran.append(("stock", len(a)))
        if len(a) > self.room:
            self.partial = weakref.ref(partial := torch.ones(1))  # noqa: F841
            raise RuntimeError("CUDA out of memory")
        return self.function(a, b)

    def ours(self, a, b):
        self.ran.append(("ours", len(a)))
        ordered = b.sort().values
        return torch.searchsorted(ordered, a + 3) - torch.searchsorted(ordered, a - 2)

    def in_pieces(self, stock, scratch, a, b):
        return torch.cat(
            [stock(some, b) for some in a.split(min(10, max(1, scratch // 8 // len(b))))]
        )

    def stock_bytes(self, a, b):
        return 8 * len(a) * len(b)

    def probes(self):
        yield torch.arange(4), torch.arange(6)

    def real_calls(self):
        return [way for way, size in self.ran if size == len(A)]


def run(substitute, expected=None, device="cpu"):
    a, b = A.to(device), B.to(device)
    assert_same(substitute(a, b), substitute.function(a, b) if expected is None else expected)
    return substitute.real_calls()

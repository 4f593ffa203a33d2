"""Prints, as JSON, the facts about each launch below when compiled for the target given."""

import json
import sys

import torch

from support.compiler import compiled_kernels, facts
from tritonsafe_kernels.index import kernel as index
from tritonsafe_kernels.match.rules import RULES, Options
from tritonsafe_kernels.nonzero import kernel as nonzero
from tritonsafe_kernels.reshape import kernel as reshape
from tritonsafe_kernels.stack import kernel as stack

CPU, SCRATCH = torch.device("cpu"), 2**28


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def rows(count):
    return torch.zeros(count, dtype=torch.int64)


def matching(rules, low_quality, ignores=False, over="union"):
    def launch(n):
        ignore = ones(n * 9, dtype=torch.bool) if ignores else None
        options = Options(
            RULES[rules], (0.3, 0.7), (0, -1, 1), low_quality, 0.0, ignore, over, None
        )
        # Imported late, because it looks at whether the GPU is AMD's.
        from tritonsafe_kernels.match import kernel as match

        match.match(ones(n, 4), ones(n * 9, 4), options)

    return launch


#: Each is a function of a size: a number of boxes, or the side of an image.
LAUNCHES = {
    "match detectron2": matching("detectron2", "ties"),
    "match torchvision": matching("torchvision", None),
    "match ssd": matching("torchvision", "first"),
    "match mmdet": matching("mmdet", "ties", ignores=True),
    "match mmdet iof": matching("mmdet", None, over="anchor"),
    "match maskrcnn_benchmark": matching("maskrcnn_benchmark", "ties"),
    "nonzero": lambda n: nonzero.nonzero(ones(3, n, n, dtype=torch.bool), SCRATCH),
    "nonzero float": lambda n: nonzero.nonzero(ones(n * n), SCRATCH),
    "nonzero unpacked": lambda n: nonzero.nonzero(ones(n, n, dtype=torch.bool), 0),
    "nonzero strided": lambda n: nonzero.nonzero(ones(n + 1, 3, 2).transpose(0, 2), SCRATCH),
    "masked_select": lambda n: nonzero.masked_select(ones(n, n), ones(n, n) > 0, SCRATCH),
    "reshape": lambda n: reshape.reshape(ones(n + 1, 3, 64).transpose(0, 1), (3 * n + 3, 64)),
    "reshape strided": lambda n: reshape.reshape(
        ones(n + 1, 3, dtype=torch.half).t(), (3 * n + 3,)
    ),
    "index": lambda n: index.index(ones(n, 4), [0], [rows(n + 1)]),
    "index_put_": lambda n: index.index_put_(ones(n, 4), [0], [rows(n + 1)], ones(n + 1, 4)),
    "index_select": lambda n: index.index_select(ones(n, 4), 0, rows(n + 1), CPU),
    "gather strided": lambda n: index.gather(ones(n, 4), 0, rows(2 * n + 2).view(-1, 2), CPU),
    "stack": lambda n: stack.stack([ones(n, 4), ones(1, 4)], (n, 4), 0),
    "stack images": lambda n: stack.stack([ones(3, n, n, dtype=torch.uint8)] * n, (3, 48, 48), 0),
    "pack": lambda n: stack.pack([ones(n, 5, dtype=torch.int64), ones(3, 5, dtype=torch.int64)]),
}

if __name__ == "__main__":
    found = {}
    for name, launch in LAUNCHES.items():
        with compiled_kernels(sys.argv[1]) as kernels:
            launch(37)
            first = list(kernels)
            for size in (1, 16, 48):
                launch(size)
        found[name] = {
            "kernels": [*map(facts, first)],
            "variants": len({k.asm["ttir"] for k in kernels}),
        }
    print(json.dumps(found))

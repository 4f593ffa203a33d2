"""Two gloo ranks of a DETR. Rank 1 has no objects in the first step and the third, and neither in the fourth.

It is transformers' `TEST_MODEL`, or else the checkout on the path, with its own training loop.
"""

import datetime
import importlib
import os
import sys

import torch
import torch.distributed as dist

from plugins.common.scenarios.helpers import digest
from plugins.detr.scenarios import batches as made

NAME = os.environ.get("TEST_MODEL")
api = importlib.import_module(
    f"plugins.detr.scenarios.{'of_transformers' if NAME else 'checkouts'}"
)


def train(rank):
    wait = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{os.path.abspath('ranks')}", wait, 2, rank)
    torch.manual_seed(0)
    network, criterion = (api.model(NAME), None) if NAME else api._from_yaml(128, None)
    shared = torch.nn.parallel.DistributedDataParallel(
        network, find_unused_parameters=sys.argv[1] == "unused"
    )
    optimiser = torch.optim.AdamW(network.parameters(), 1e-4)
    torch.manual_seed(rank)
    steps = [[0, 0] if step == 3 or (rank and step in (0, 2)) else [3, 7] for step in range(5)]
    if NAME:
        for counts in steps:
            optimiser.zero_grad()
            api.loss(shared, counts).backward()
            optimiser.step()
    else:
        engine = importlib.import_module(f"{api.PACKAGE}.solver.det_engine")
        tensor = torch.tensor  # its meters are summed on "cuda"
        torch.tensor = lambda *x, device=None, **y: tensor(*x, **y)
        batches = [(torch.rand(2, 3, 128, 128), made.targets(counts)) for counts in steps]
        names = engine.train_one_epoch.__code__.co_varnames
        extra = {"use_wandb": False} if "use_wandb" in names else {}
        first = (False, None) * ("self_lr_scheduler" in names)
        engine.train_one_epoch(
            *first, shared, criterion, batches, optimiser, "cpu", 0, max_norm=0.1, **extra
        )
    os.write(1, f"weights {digest(network.parameters())}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")

"""Two gloo ranks on loopback, started by `LAUNCHER`. Rank 1's batches are empty.

It uses MonoFlex or its stand-in, and `flatten`, which is to be guarded.
"""

import os
import socket
import sys

import torch
import torch.distributed as dist
from flatten import Rows
from torch import nn
from torch.utils.data import DataLoader

from plugins.common.scenarios.helpers import digest
from plugins.monoflex.scenarios import loss as monoflex_loss


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls, self.reg = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 50, 1)

    def forward(self, images):
        return {"cls": self.cls(images).sigmoid(), "reg": self.reg(images)}


def train():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model, loss = nn.parallel.DistributedDataParallel(Heads()), monoflex_loss.build()
    optimiser, start = torch.optim.SGD(model.parameters(), lr=1e-3), model.module.reg.weight.clone()
    method = "spawn" if rank else "fork"
    for images in DataLoader(Rows(), 2, num_workers=1, multiprocessing_context=method):
        optimiser.zero_grad()
        sum(loss(model(images), [monoflex_loss.target(2 - 2 * rank)] * 2)[0].values()).backward()
        optimiser.step()
    assert not torch.equal(start, model.module.reg.weight)
    os.write(1, f"weights {digest(model.parameters())}\n".encode())
    dist.barrier()


def join_and_train(rank, address):
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    train()
    dist.destroy_process_group()


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def on_cpus():
    """detectron2's `launch` insists on NCCL and a GPU for each rank."""
    stock = dist.init_process_group
    dist.init_process_group = lambda backend, **options: stock("gloo", **options)
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
    torch.cuda.set_device = lambda rank: setattr(torch.cuda, "is_available", lambda: False)


if (
    __name__ == "__mp_main__"
    and os.environ["LAUNCHER"] == "detectron2"
    and "detectron2" not in sys.modules
):
    import detectron2.engine  # noqa: F401

    if not os.environ.get("IS_RANK"):  # and not one of its workers
        os.environ["IS_RANK"] = "1"
        on_cpus()

if __name__ == "__main__":
    if os.environ["LAUNCHER"] == "torchrun":
        join_and_train(int(os.environ["RANK"]), "env://")
    elif os.environ["LAUNCHER"] == "spawn":
        torch.multiprocessing.spawn(join_and_train, (free_address(),), nprocs=2)
    else:
        from detectron2.engine import launch

        launch(train, 2, dist_url=free_address())

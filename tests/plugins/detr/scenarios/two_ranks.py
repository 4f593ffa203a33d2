"""Two gloo ranks of transformers' RT-DETR. Only rank 1 has a crowd, and `sys.argv[1]` is its cap."""

import os
import sys

import torch
import torch.distributed as dist

from plugins.common.scenarios.helpers import digest
from plugins.detr.scenarios import of_transformers as api
from support import memory


def train(rank, megabytes):
    dist.init_process_group("gloo", f"file://{os.path.abspath('ranks')}", rank=rank, world_size=2)
    network = api.model("RTDetr", attn_implementation="eager")
    shared = torch.nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)
    optimiser = torch.optim.SGD(network.parameters(), lr=1e-3)
    torch.manual_seed(rank)
    for most in (7, 600 if rank else 9, 7):
        optimiser.zero_grad()
        with memory.address_space_limit(10**6 * (megabytes if most == 600 else 10**6)):
            api.loss(shared, [3, most]).backward()
        optimiser.step()
    os.write(1, f"weights {digest(network.parameters())}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (int(sys.argv[1]),), nprocs=2, start_method="fork")

"""DDP over NCCL, with mixed precision, a kernel, and a step in which the last rank has no objects.

    torchrun --standalone --nproc-per-node gpu tools/gpu/ddp.py

That step skips the box head. The weights must be those of `find_unused_parameters=True`. On one GPU
the only rank is the empty one, which still takes NCCL's streams through the repair.
"""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

import tritonsafe
from support import matching, simulated_gpu

STEPS, EMPTY_STEP, SIDE = 4, 2, 64


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.scores, self.offsets = nn.Linear(4, 16), nn.Linear(16, 1), nn.Linear(16, 4)

    def forward(self, anchors: Tensor, boxes: Tensor) -> Any:
        """The loss, from `(A, 4)` anchors and `(N, 4)` boxes."""
        features = self.body(anchors / SIDE).relu()
        if not len(boxes):
            return self.scores(features).square().mean()
        matches = tritonsafe.match_boxes(boxes, anchors, backend="triton")
        offsets = (boxes[matches.box] - anchors) / SIDE
        score_loss = (self.scores(features)[:, 0] - matches.iou).square().mean()
        return score_loss + (self.offsets(features) - offsets).abs().mean()


def train(device: torch.device, **options: Any) -> Tensor:
    """The last weights, in one vector."""
    rank, is_last = dist.get_rank(), dist.get_rank() == dist.get_world_size() - 1
    counts = [0 if is_last and step == EMPTY_STEP else 5 for step in range(STEPS)]
    samples: Any = [{"boxes": matching.random_boxes(n, SIDE, rank).cpu()} for n in counts]
    anchors = matching.grid_anchors(SIDE, SIDE).to(device)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Detector().to(device), **options)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(samples):
        optimiser.zero_grad()
        with torch.autocast("cuda"):
            loss = model(anchors, batch["boxes"][0].to(device))
        loss.backward()
        optimiser.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def main() -> None:
    device = torch.device("cuda", 0 if simulated_gpu.started else int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("gloo" if simulated_gpu.started else "nccl")
    expected, found = train(device, find_unused_parameters=True), train(device)
    if dist.get_world_size() <= 2:
        assert torch.equal(found, expected), "the weights differ from find_unused_parameters=True's"
    else:  # the order of a sum depends on the buckets, and float16 magnifies its rounding
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    of_rank_0 = found.clone()
    dist.broadcast(of_rank_0, 0)
    assert torch.equal(found, of_rank_0), "the ranks' weights differ"
    assert tritonsafe.repairs() or dist.get_rank() < dist.get_world_size() - 1, "no repair was made"
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} passed, over {dist.get_backend()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

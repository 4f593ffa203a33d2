"""DETR's matching cost, as PTX, beside its torch path."""

import pytest
import torch

from support import simulated_gpu
from support.compare import assert_same
from tritonsafe._ops.block_cost import BLOCK_COST
from tritonsafe_kernels.block_cost.fallback import Batch, Rules

pytestmark = pytest.mark.needs("match_kernel", "gcc")

RULES = [
    Rules(5, 2, partner=2),
    Rules(0.3, 1.7, "adds", 1e-6),
    Rules(5, 2, "floors", 1e-7, clamps_sizes=True, partner=1),
    Rules(5, 2, "yolo", 1e-7, partner=2),
]


def batch(seed, dtype):
    """The predictions are a strided view. Some boxes are equal, tiny, flat, inverted or infinite."""
    torch.manual_seed(seed)
    images, queries, count = (int(torch.randint(1, most, ())) for most in (5, 200, 30))
    wide, boxes = torch.rand(images, queries + 3, 6).to(dtype), torch.rand(count, 4)
    predicted = wide[:, 3:, 1:5]
    for x in (predicted[0], boxes):
        x[::3, 2:] *= 1e-3
        x[1::7, 2], x[2::9, 3], x[5::11, 0] = 0, -0.1, torch.inf if seed % 2 else 0.5
    boxes[0] = predicted[0, 0]
    return Batch(predicted, boxes, torch.randint(images, (count,)), torch.randn(count, queries))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rules", RULES, ids=lambda rules: rules.guard)
def test_the_kernel_has_torchs_bits(rules, dtype, gpu):
    for seed in range(6):
        given = simulated_gpu.DEVICE, batch(seed, dtype), rules
        assert_same(BLOCK_COST("triton", *given), BLOCK_COST("torch", *given), f"seed {seed}")
    assert {launch.name for launch in gpu.launches} == {"block_cost_kernel"}

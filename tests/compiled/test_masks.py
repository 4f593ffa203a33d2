"""The ops on masks as PTX, beside plain Python, and what they cost a GPU."""

import pytest
import torch

import tritonsafe
from support import gpu_costs, odd_masks, ptx
from support.compare import assert_same
from tritonsafe._ops.masks import _iou

pytestmark = pytest.mark.needs("every_kernel", "gcc")

DTYPES = [torch.bool, torch.float32]


@pytest.fixture
def kernel():
    return __import__("tritonsafe_kernels.masks.kernel", fromlist=["kernel"])


@pytest.mark.parametrize("scratch", [20_000, 2**28])
def test_odd_masks_at_any_scratch(gpu, kernel, scratch):
    for seed in range(12):
        a, b = odd_masks.pair(seed, most=20 if seed < 3 else 4, dtypes=DTYPES)
        assert_same(_iou(kernel.overlaps(a, b, scratch)), odd_masks.iou(a, b), f"seed {seed}")
        assert kernel.encode(a, True, scratch) == odd_masks.encoded(a), seed
    names = {launch.name for launch in gpu.launches}
    assert names == {"pack_kernel", "shared_kernel", "runs_kernel"}


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16], ids=str)
def test_other_dtypes(gpu, kernel, dtype):
    for seed in range(6):
        a, b = odd_masks.pair(seed, dtypes=[dtype])
        assert_same(_iou(kernel.overlaps(a, b, 2**28)), odd_masks.iou(a, b))
        assert kernel.encode(a, True, 2**28) == odd_masks.encoded(a)


@pytest.mark.parametrize("axis", range(3))
def test_strides_whose_offsets_pass_32_bits(kernel, axis):
    """The memory is reserved, and barely touched."""
    values, strides = torch.rand(5, 5, 5) < 0.5, [25, 5, 1]
    strides[axis] = 2**30 + 125
    masks = torch.empty(2**32 + 1000, dtype=torch.bool).as_strided(values.shape, strides)
    masks.copy_(values)
    with ptx.simulating():
        assert_same(_iou(kernel.overlaps(masks, masks, 2**28)), odd_masks.iou(values, values))
        assert kernel.encode(masks, True, 2**28) == odd_masks.encoded(values)


def test_launches_and_syncs_do_not_grow_and_only_the_runs_reach_the_host(device):
    for count in (2, 64):
        masks = torch.zeros(count, 64, 64, dtype=torch.bool, device=device)
        masks[:, 10:20, 30:35] = True
        tritonsafe.mask_iou(masks, masks), tritonsafe.encode_masks(masks)  # a first call is checked
        with gpu_costs.counting() as of_iou:
            tritonsafe.mask_iou(masks, masks)
        with gpu_costs.counting() as of_encoding:
            tritonsafe.encode_masks(masks)
        assert (of_iou.launches, of_iou.syncs) == (12, 0)
        assert (of_encoding.launches, of_encoding.syncs) == (7, 2)
        assert of_encoding.host_bytes == 8 * (count + 1) + 4 * 10 * count  # each has ten edges

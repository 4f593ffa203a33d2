"""The kernels for pairs, as PTX."""

import pytest
import torch

import tritonsafe
from support import gpu_costs, pairs
from support.compare import assert_same

pytestmark = pytest.mark.needs("every_kernel", "gcc")


def test_odd_scenes(gpu):
    for seed in range(40):
        boxes, anchors = pairs.odd_scene(seed)
        margin = [0.0, 1e-9, 1.0, -1.0, -1e-37][seed % 5]
        found = tritonsafe.box_pairs(boxes, anchors, margin=margin, backend="triton")
        assert_same(found, pairs.meeting(boxes, anchors, margin), f"seed {seed}")


def test_odd_lists(gpu):
    for seed in range(40):
        groups, values, count = pairs.odd_list(seed)
        found = tritonsafe.best_pairs(groups, values, count, backend="triton")
        assert_same(found, pairs.top(groups, values, 1, count)[:, 0], f"seed {seed}")
        groups, k = groups.sort().values, 1 + seed % 14
        found = tritonsafe.top_pairs(groups, values, k, count, backend="triton")
        assert_same(found, pairs.top(groups, values, k, count), f"seed {seed}")


def test_groups_out_of_order_stay_in_bounds(gpu):
    groups, values, count = pairs.odd_list(3)
    found = tritonsafe.top_pairs(groups, values, 3, count, backend="triton")
    assert found.min() >= -1 and found.max() < len(groups)


def test_a_crowd_takes_six_launches_and_one_sync_and_skips_most_tiles(gpu):
    boxes, points = pairs.crowd(300, 640, most=100)

    def run(backend):
        box, anchor = tritonsafe.box_pairs(boxes, points, backend=backend)
        values = (anchor * 7919 % 101).float()
        top = tritonsafe.top_pairs(box, values, 10, len(boxes), backend=backend)
        return box, anchor, top, tritonsafe.best_pairs(anchor, values, len(points), backend=backend)

    expected = run("torch")
    run("auto")
    gpu.launches.clear()
    with gpu_costs.counting() as counts:
        found = run("auto")
    assert_same(found, expected)
    assert (len(gpu.launches), counts.syncs) == (6, 1)
    assert gpu.launches[1].read < boxes.size(0) * points.numel() * 4 / 2


def test_offsets_past_32_bits(gpu):
    """The last group's row of the result starts at byte 2^32. Untouched pages take no memory."""
    count = 2**28 + 1
    groups, values = torch.tensor([count - 1] * 3), torch.tensor([1.0, 3.0, 2.0])
    tritonsafe.top_pairs(groups, values, 2, 1, backend="triton")
    gpu.blocks = lambda blocks: [blocks - 1]
    assert tritonsafe.top_pairs(groups, values, 2, count, backend="triton")[-1].tolist() == [1, 2]

"""What only a GPU can show. The op tests also run on the GPU wherever there is one.

Under `--compiled` they run on the simulated one, but for the lines that need streams or graphs.
"""

import warnings

import pytest
import torch

import tritonsafe
from support import assigning, crowds, features, matching
from support.compare import assert_same
from tritonsafe._dispatch import memory, ties
from tritonsafe._ops.fused import DYNAMIC_K, TASK_ALIGNED

pytestmark = pytest.mark.needs("gpu", "triton")

RPN = {"thresholds": (0.3, 0.7), "labels": (0, -1, 1), "low_quality": "ties"}

#: Only blocks that really run at once can race, and the simulated GPU is slow.
IS_REAL = features.has("cuda")
REPEATS, CROWD = (10, 35_000) if IS_REAL else (1, 1000)
BATCHES = crowds.BATCHES if IS_REAL else crowds.SMALL_BATCHES


def kernel_calls(op):
    return tritonsafe.status()["ops"][op][0]["calls"]


@pytest.mark.parametrize("rules", ["detectron2", "torchvision", "mmdet", "maskrcnn_benchmark"])
def test_matching_at_full_size_is_exact_and_free_of_races(rules):
    anchors = matching.grid_anchors(800, 1344, strides=(4, 8, 16, 32, 64))
    boxes = matching.awkward_boxes(200 if IS_REAL else 20, 800, anchors).cuda()
    anchors, before = anchors.cuda(), kernel_calls("match_boxes")
    expected = matching.expected(boxes, anchors, rules, **RPN)
    for _ in range(REPEATS):
        assert_same(tritonsafe.match_boxes(boxes, anchors, rules=rules, **RPN), expected)
    assert kernel_calls("match_boxes") == before + REPEATS


def test_matching_waits_for_nothing_and_needs_little_memory():
    anchors = matching.grid_anchors(1120, 1200, strides=(8,)).cuda()
    boxes = matching.random_boxes(CROWD, 1120).cuda()
    expected = tritonsafe.match_boxes(boxes, anchors, **RPN, backend="torch")
    tritonsafe.match_boxes(boxes[:9], anchors, **RPN)  # the first-use check does wait
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = tritonsafe.match_boxes(boxes, anchors, **RPN)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 2**22
    assert_same(found, expected)


@pytest.mark.slow
def test_nonzero_past_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of GPU memory")
    masks = torch.zeros(4097, 1024, 1024, dtype=torch.bool, device="cuda")
    hits = [[0, 0, 0], [2047, 1023, 1023], [2048, 0, 0], [4096, 1023, 1023]]
    for hit in hits:
        masks[tuple(hit)] = True
    assert tritonsafe.nonzero(masks, backend=backend).tolist() == hits


def test_rows_come_straight_from_pinned_memory():
    table, rows = torch.rand(5000, 64).pin_memory(), torch.tensor([4999, 0, 7])
    before = kernel_calls("index_select")
    assert_same(tritonsafe.index_select(table, 0, rows, device="cuda"), table[rows].cuda())
    assert kernel_calls("index_select") == before + 1


def test_kernels_follow_the_tensors_device():
    x = torch.rand(2048, 2048, device=torch.cuda.device_count() - 1) > 0.99
    assert_same(tritonsafe.nonzero(x, backend="triton"), x.nonzero())


@pytest.mark.needs("cuda")
def test_kernels_follow_the_current_stream(device):
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        x = (torch.rand(2048, 2048, device=device) @ torch.rand(2048, 2048, device=device)) > 530
        found = tritonsafe.nonzero(x, backend="triton")
    stream.synchronize()
    assert_same(tritonsafe.nonzero(x, backend="triton"), found)
    assert_same(found, x.nonzero())


@pytest.mark.needs("cuda")
def test_a_cuda_graph_replays_on_new_values():
    anchors = matching.grid_anchors(256, 256).cuda()
    boxes = matching.random_boxes(20, 256).cuda()

    def step():
        padded = tritonsafe.stack([boxes[:count] for count in range(1, 10)]).data
        return padded, tuple(tritonsafe.match_boxes(boxes, anchors, **RPN))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        recorded = step()
    boxes.copy_(matching.random_boxes(20, 256, seed=1))
    graph.replay()
    assert_same(recorded, step())


def test_the_free_memory_counts_torchs_cache_and_not_its_tensors(device):
    torch.cuda.empty_cache()
    nearly_all = torch.cuda.mem_get_info(device)[0] - 2**29
    assert memory.fits(nearly_all, device)
    ballast = torch.empty(2**30, dtype=torch.uint8, device=device)
    assert not memory.fits(nearly_all, device)
    del ballast
    assert memory.fits(nearly_all, device)


@pytest.mark.skipif(bool(torch.version.hip), reason="AMD's ties vary")
def test_topk_takes_the_lowest_of_tied_indices(device):
    assert [ties.wrong_rule(device, k) for k in range(1, 16)] == [None] * 15


@pytest.mark.parametrize("size", BATCHES)
@pytest.mark.parametrize(
    ("op", "make"), [(TASK_ALIGNED, assigning.padded), (DYNAMIC_K, assigning.listed)]
)
def test_a_fused_assigner_is_exact_and_free_of_races_and_waits_once(op, make, size, device):
    for seed in range(6 if IS_REAL else 1):
        batch, rules = make(seed, BATCHES[size])
        batch = batch._make(x if x is None else x.to(device) for x in batch)
        with torch.autocast("cuda"):
            expected = op("torch", device, batch, rules)
            for _ in range(REPEATS):
                assert_same(op("triton", device, batch, rules), expected)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                op("triton", device, batch, rules)
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(x.message) for x in caught) == 1


def test_the_watch_for_nan_never_waits(capsys):
    weight = torch.nn.Parameter(torch.ones(3, device="cuda"))
    optimiser = torch.optim.SGD([weight], 0.01)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in torch.utils.data.DataLoader(range(1, 200), None):
            optimiser.zero_grad()
            (weight * (float("nan") if step == 100 else 1)).sum().backward()
            optimiser.step()
            if step == 99:  # from here on it may
                torch.cuda.set_sync_debug_mode("default")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "That began with this batch:\n  [99]\n" in capsys.readouterr().err

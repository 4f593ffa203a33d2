"""On a GPU that has no kernel, each op costs what torch's does, or as little more as it can."""

import pytest
import torch

import tritonsafe
from support import gpu_costs, matching, simulated_gpu, strategies
from support.compare import assert_same, assert_same_gradients
from tritonsafe._ops import nonzero
from tritonsafe_kernels.nonzero import large

pytestmark = pytest.mark.needs("dispatch_modes")

SEARCHES = {
    "nonzero": (tritonsafe.nonzero, torch.nonzero),
    "masked_select": (lambda x: tritonsafe.masked_select(x, x), lambda x: x.masked_select(x)),
}


@pytest.fixture(autouse=True)
def _no_kernels():
    with simulated_gpu.running(kernels=False, holds_inputs=True):
        yield


def cost(function, *args, **options):
    function(*args)  # a path's first use is checked
    with gpu_costs.counting(**options) as counts:
        result = function(*args)
    return result, counts.ops, counts.syncs


@pytest.mark.parametrize("op", SEARCHES)
def test_a_search_that_fits_is_torchs(op):
    masks = torch.zeros(64, 1024, 1024, dtype=torch.bool)
    masks[::5, 7, 9] = True
    ours, stock = (cost(search, masks) for search in SEARCHES[op])
    assert_same(ours, stock)
    assert ours[1:] == (1, 1)


@pytest.mark.parametrize("op", SEARCHES)
@pytest.mark.parametrize(("has_no_limit", "syncs"), [(True, 1), (False, 3)])
def test_past_torchs_limit_a_search_waits_once_for_each_large_piece(
    op, has_no_limit, syncs, monkeypatch
):
    """The limit is scaled down from 2^30 elements to 2^20."""
    monkeypatch.setattr(large, "PIECE", 2**20)
    monkeypatch.setattr(nonzero, "GPU_SEARCH_HAS_LIMIT", not has_no_limit)
    masks = strategies.filled([41, 256, 256], torch.bool, 0, 0.01)
    ours, stock = (cost(search, masks) for search in SEARCHES[op])
    assert_same(ours[0], stock[0])
    assert ours[0].stride() == stock[0].stride() and ours[2] == syncs


def test_large_pieces_have_torchs_gradient(monkeypatch):
    monkeypatch.setattr(large, "PIECE", 100)
    mask = strategies.filled([3, 170], torch.bool, 0)
    ours, stock = (lambda x: large.masked_select(x, mask, 2**20), lambda x: x[mask])
    assert_same_gradients(ours, stock, torch.rand(3, 170))


def test_a_search_that_runs_out_of_memory_goes_on_in_small_pieces(configure, monkeypatch):
    configure(scratch_mb=1)
    masks, stock = strategies.filled([8, 256, 256], torch.bool, 0, 0.01), torch.nonzero

    def short_of_memory(x):
        if x.numel() > 2**18:
            raise RuntimeError("CUDA out of memory")
        return stock(x)

    whole = next(other for other in nonzero.NONZERO.others if other.name == "whole")
    monkeypatch.setattr(whole, "function", short_of_memory)
    assert_same(tritonsafe.nonzero(masks), stock(masks))
    assert not any(whole.faults.values())


@pytest.mark.parametrize(("count", "pieces"), [(16, 1), (100, 4)])
def test_matching_never_waits(count, pieces):
    """Called directly it keeps to the scratch bound. The plugins try the framework's code first."""
    boxes, anchors = (
        matching.random_boxes(count, 800),
        matching.grid_anchors(800, 1344, (4, 8, 16, 32, 64)),
    )
    options = {
        "rules": "torchvision",
        "thresholds": (0.3, 0.7),
        "labels": (0, -1, 1),
        "low_quality": "ties",
    }
    tritonsafe.match_boxes(boxes[:1], anchors, **options)
    with gpu_costs.counting() as counts:
        found = tritonsafe.match_boxes(boxes, anchors, **options)
    assert_same(found, matching.expected(boxes, anchors, **options))
    assert counts.syncs == 0 and counts.ops <= 6 + 38 * pieces, counts

"""The matching plugins on their GPU branches, and under `torch.compile`, in the real frameworks.

The GPU is `support.simulated_gpu`, and the compiled caller is on the CPU.
"""

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged

pytestmark = [pytest.mark.slow, pytest.mark.needs("dispatch_modes", "linux")]

TRAINED = {
    "detectron2": ["crowded_batch", "retinanet"],
    "mmdet": ["crowded_batch", "retinanet"],
    "torchvision": ["crowded_batch", "retinanet", "ssd"],
}

#: Besides its two launches, the most ops and host syncs of each framework's method with the kernel.
WITH_KERNEL = {"detectron2": (8, 1), "mmdet": (11, 0), "torchvision": (14, 0)}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.needs(name)) for name in TRAINED]
)
def framework(request):
    return request.param


def run(framework, *cases, **variables):
    return processes.run_scenario(f"{framework}.models", *cases, **variables)


@pytest.fixture(scope="module")
def stock(framework):
    cases = [*TRAINED[framework], "costs", "short_of_memory"]
    return run(framework, *cases, TEST_GPU="no kernels", TRITONSAFE_DISABLE=1)


@pytest.fixture(scope="module")
def with_kernel(framework, tmp_path_factory):
    """With an empty cache, because compiling must not change the run either."""
    cache = tmp_path_factory.mktemp("triton")
    return run(framework, *TRAINED[framework], "costs", TEST_GPU="sm_80", TRITON_CACHE_DIR=cache)


@pytest.fixture(scope="module")
def without_kernel(framework):
    cases = "costs", "short_of_memory"
    return run(framework, *cases, TEST_GPU="no kernels", TRITONSAFE_FAST="never")


@pytest.mark.needs("match_kernel", "gcc")
def test_training_on_compiled_ptx_gives_stocks_losses_and_gradients(framework, stock, with_kernel):
    for case in TRAINED[framework]:
        assert_unchanged(stock[case], with_kernel[case])
        ran = with_kernel[case].ran
        assert ran["ptx best_kernel"] >= ran["ptx label_kernel"] >= ran["match_boxes/triton"] > 0
        assert not ran["match_boxes/tiled"] and not ran["match_boxes/torch"], ran


@pytest.mark.needs("match_kernel", "gcc")
def test_the_kernel_needs_fewer_launches_and_syncs_than_stock(framework, stock, with_kernel):
    assert with_kernel["costs"].error is None, with_kernel["costs"].trace
    for count, (ops, syncs, result) in with_kernel["costs"].value.items():
        stock_ops, stock_syncs, expected = stock["costs"].value[count]
        assert_same(result, expected)
        assert ops <= WITH_KERNEL[framework][0] and syncs <= WITH_KERNEL[framework][1]
        assert ops + 2 < stock_ops and syncs < stock_syncs


def test_with_only_rescues_the_ops_and_syncs_are_stocks(stock, without_kernel):
    assert_unchanged(stock["costs"], without_kernel["costs"])
    assert not without_kernel["trials"] and not without_kernel["costs"].ran["match_boxes/torch"]


def test_with_no_kernel_and_no_memory_it_matches_in_pieces(framework, stock, without_kernel):
    outcome = without_kernel["short_of_memory"]
    assert "CUDA out of memory" in stock["short_of_memory"].error
    assert outcome.error is None, outcome.trace
    result, syncs = outcome.value
    assert_same(result, stock["costs"].value[100][2])
    assert syncs <= WITH_KERNEL[framework][1]
    assert outcome.ran["match_boxes/torch"] >= outcome.ran["repaired match_boxes"] == 2
    assert "100 boxes x 268,569 anchors ran out of memory" in without_kernel.log


@pytest.mark.needs("torchvision")
@pytest.mark.extra
def test_with_only_rescues_a_compiled_caller_runs_the_stock_code():
    outcome = run("torchvision", "compiled", TRITONSAFE_FAST="never")["compiled"]
    assert outcome.error is None, outcome.trace
    assert not outcome.ran["match_boxes/tiled"]


def test_a_compiled_caller_does_not_get_the_matrix_back(framework):
    stock = run(framework, "uncompiled", TRITONSAFE_DISABLE=1)
    outcome = run(framework, "compiled")["compiled"]
    assert outcome.error is None, outcome.trace
    (results, used), (expected, stock_used) = outcome.value, stock["uncompiled"].value
    assert_same(results, expected)
    assert used < 300 * 10**6 < stock_used and outcome.ran["match_boxes/tiled"] >= 3

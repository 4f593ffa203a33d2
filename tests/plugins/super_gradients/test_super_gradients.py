import pytest
import torch

from support import processes
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("super_gradients")


@pytest.fixture(scope="module")
def runs():
    return processes.stock_and_patched("super_gradients.loaders")


@pytest.mark.parametrize(
    "case", ["no_workers", "two_workers", "spawned_worker", "already_converted"]
)
def test_batches_and_losses_equal_the_configured_pipelines(runs, case):
    stock, patched = runs
    assert "equal size" in stock[case].error or "not resizable" in stock[case].error
    assert patched[case].error is None, patched[case].trace
    assert_same(patched[case].value, stock["configured"].value)
    assert [len(targets) for _, targets, _ in patched[case].value] == [4, 4, 4, 0]


def test_the_reported_call_is_repaired_and_logged(runs):
    stock, patched = runs
    assert "stack expects each tensor to be equal size" in stock["as_reported"].error
    assert patched["as_reported"].value == [((2, 3, 64, 96), 6)] * 4
    assert "repaired collate at" in patched.log and "image, class, cx, cy, w, h" in patched.log


def test_normalised_targets_come_back_in_pixels(runs):
    expected = [targets for _, targets, _ in runs[0]["configured"].value]
    for ours, configured in zip(runs[1]["normalised"].value[:2], expected):
        assert torch.allclose(ours, configured, atol=1e-4)


@pytest.mark.parametrize(
    "case",
    ["configured", "own_collate", "equal_counts", "own_padding", "batches_of_one", "other_dataset"],
)
def test_what_is_left_alone(runs, case):
    assert_unchanged(*(run[case] for run in runs))


def test_images_of_different_sizes_still_raise(runs):
    error = runs[1]["different_sizes"].error
    assert error.startswith("RuntimeError") and "DetectionPaddedRescale" in error
    assert "(64, 96, 3)" in error and "(80, 80, 3)" in error

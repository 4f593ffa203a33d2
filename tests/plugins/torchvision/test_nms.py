import pytest

from support import features, processes
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("torchvision")

LOOP = "_batched_nms_vanilla"

#: The cases, by what they need.
CASES = {
    "torchvision": ["few_on_the_cpu", "many_on_the_cpu", "wrong_length"],
    "torchscript": ["script", "trace"],
    "dispatch_modes": ["costs"],
    "dynamo": ["compile", "compile_whole_graph"],
    "second_device_allocator": [
        f"{size}_{place}"
        for size in ("few", "many")
        for place in ("ids_on_the_cpu", "ids_elsewhere", "scores_elsewhere")
    ],
}


@pytest.fixture(scope="module")
def runs():
    cases = [case for needs in CASES if features.has(needs) for case in CASES[needs]]
    return processes.stock_and_patched("torchvision.nms", *cases)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.needs(needs))
        for needs in CASES
        if needs != "second_device_allocator"
        for case in CASES[needs]
    ],
)
def test_one_device_is_as_stock(runs, case):
    stock, patched = (run[case] for run in runs)
    assert_unchanged(stock, patched)
    assert stock.value is not None


def test_only_the_loop_passes_through_the_patch(runs):
    assert not runs[1]["few_on_the_cpu"].ran and runs[1]["many_on_the_cpu"].ran == {LOOP: 1}


@pytest.mark.needs("second_device_allocator")
@pytest.mark.parametrize("place", ["ids_on_the_cpu", "ids_elsewhere"])
def test_the_trick_takes_ids_from_anywhere_by_itself(runs, place):
    stock, patched = (run[f"few_{place}"] for run in runs)
    assert_unchanged(stock, patched)
    assert_same(patched.value, runs[0]["few_on_the_cpu"].value)


@pytest.mark.needs("second_device_allocator")
@pytest.mark.parametrize("place", ["ids_on_the_cpu", "ids_elsewhere"])
def test_the_loop_is_repaired(runs, place):
    stock, patched = (run[f"many_{place}"] for run in runs)
    assert "indices should be either on cpu" in stock.error
    assert patched.error is None, patched.trace
    assert_same(patched.value, runs[0]["many_on_the_cpu"].value)
    assert patched.ran == {LOOP: 1, "repaired batched_nms": 1}


@pytest.mark.needs("second_device_allocator")
@pytest.mark.parametrize("size", ["few", "many"])
def test_scores_on_another_device_keep_their_error(runs, size):
    stock, patched = (run[f"{size}_scores_elsewhere"] for run in runs)
    assert "same device" in stock.error and patched.error == stock.error
    assert not patched.ran["repaired batched_nms"]

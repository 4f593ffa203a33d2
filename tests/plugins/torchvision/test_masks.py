"""The quick paths for masks. `test_stages.py` has their rescues."""

import pytest
import torch

from support import features, processes
from support.compare import assert_unchanged

pytestmark = pytest.mark.needs("torchvision")

SCENARIO = "torchvision.masks"

#: For each case, the function that our code must take every call of.
SCENES = {
    "resizing_scenes": "_resize_image_and_masks",
    "projecting_scenes": "project_masks_on_boxes",
    "pasting_scenes": "paste_masks_in_image",
    "bounding_scenes": "masks_to_boxes",
}
OTHERS = ["ordinary_tensors", "odd_masks", "odd_boxes", "noise_on_many_threads"]
OTHERS += ["captured"] * features.has("torchscript")


@pytest.fixture(scope="module")
def runs():
    """glibc fills what it allocates with rubbish, which a result must not show."""
    return processes.stock_and_patched(SCENARIO, *SCENES, *OTHERS, MALLOC_PERTURB_=85)


@pytest.mark.parametrize("case", SCENES)
def test_our_code_has_stocks_bits(runs, case):
    stock, patched = (run[case] for run in runs)
    assert_unchanged(stock, patched)
    own = (x for x in runs[1]["patches"] if x["target"].startswith("torchvision"))
    (patch,) = (x for x in own if x["target"].endswith(f":{SCENES[case]}"))
    assert patch["tier"] == "fast" and patched.ran[SCENES[case]]
    assert not patched.ran.starting_with("declined")


@pytest.mark.parametrize("case", OTHERS)
def test_other_input_has_stocks_result_or_error(runs, case):
    assert_unchanged(*(run[case] for run in runs))
    assert "the stock code runs" not in runs[1].log


def test_trials_compare_each_step(runs):
    patched = processes.run_scenario(SCENARIO, *SCENES, TRITONSAFE_FAST="auto")
    for case in SCENES:
        assert_unchanged(runs[0][case], patched[case])
    assert {x["op"] for x in patched["trials"]} == set(SCENES.values())
    assert "different" not in {x["outcome"] for x in patched["trials"]}


@pytest.mark.needs("linux")
def test_only_private_pages_are_taken_for_zeros_once_dropped():
    from tritonsafe_plugins.torchvision.masks import _drop_pages

    private, shared = (torch.ones(50_000, dtype=torch.uint8) for _ in range(2))
    assert not _drop_pages(shared.share_memory_().data_ptr(), 50_000)
    assert _drop_pages(private.data_ptr() + 3, 49_990)
    assert private.nonzero().flatten().tolist() == [0, 1, 2, *range(49_993, 50_000)]


@pytest.mark.needs("dispatch_modes")
def test_on_a_gpu():
    cases = "resizing_scenes", "projecting_scenes", "pasting_scenes"
    stock, patched = processes.stock_and_patched(
        SCENARIO, *cases, "costs", TEST_GPU="no kernels", TEST_SCENES=5
    )
    for case in cases:
        assert_unchanged(stock[case], patched[case])
    assert patched["costs"].error is None, patched["costs"].trace
    for count, ours in patched["costs"].value.items():
        theirs = stock["costs"].value[count]
        assert ours["resizing"][:2] == patched["costs"].value[10]["resizing"][:2]
        assert ours["resizing"][0] < theirs["resizing"][0]
        assert ours["resizing"][1] <= theirs["resizing"][1]
        assert ours["projecting"][:2] == (theirs["projecting"][0] + 2, 0)
        assert ours["pasting"][0] <= 2 * count + 30 and ours["pasting"][1] == 1
    assert all(ours[step][2] < theirs[step][2] for step in ours)


@pytest.mark.extra
@pytest.mark.slow
def test_a_mutant_keeps_its_own_result_and_is_rescued_in_pieces():
    run = processes.run_scenario("torchvision.mask_forks")
    for case in ("resizing", "projecting", "pasting"):
        assert run[case].error is None, run[case].trace
        assert run[case].value > 0


@pytest.mark.extra
@pytest.mark.needs("dynamo")
def test_torch_compile_gets_the_stock_code_in_one_graph():
    stock, patched = processes.stock_and_patched(SCENARIO, "compiled")
    assert_unchanged(stock["compiled"], patched["compiled"])
    assert "is not protected" not in patched.log

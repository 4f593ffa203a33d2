"""SAM and SAM 2. A checkout on `PYTHONPATH` is tested in the place of the package."""

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("segment_anything", "sam2", "linux")

ENCODED = ["objects", "uniform", "corners", "noise", "thin", "layouts", "integers", "random"]
ENCODED += ["inference_mode"]
OTHERS = ["labels", "compiled", "small", "refused", "one_wide_mask", "past_int_max"]


@pytest.fixture(scope="module")
def encodings():
    cases = *ENCODED, *OTHERS
    stock = processes.run_scenario("sam.encoding", *cases, "costs", TRITONSAFE_DISABLE=1)
    return stock, processes.run_scenario("sam.encoding", *cases)


@pytest.fixture(scope="module")
def forks():
    return processes.run_scenario("sam.forks")


@pytest.fixture(scope="module")
def models():
    return processes.stock_and_patched("sam.models")


def patches(run, name):
    return [patch for patch in run["patches"] if patch["target"].endswith(name)]


@pytest.mark.parametrize("case", ENCODED)
def test_encodings_are_stocks(encodings, case):
    stock, patched = (run[case] for run in encodings)
    assert stock.error is None and patched.error is None, stock.trace + patched.trace
    expected, made_by_stock = stock.value
    assert made_by_stock == len(expected) and patched.value == (expected, 0)
    assert patched.ran["mask_to_rle_pytorch"] == len(expected)
    assert {*patched.ran} == {"mask_to_rle_pytorch", "encode_masks/windows"}  # and no repair


def test_both_packages_have_the_fast_tier(encodings):
    assert [x["tier"] for x in patches(encodings[1], "mask_to_rle_pytorch")] == ["fast", "fast"]


@pytest.mark.parametrize("case", ["labels", "compiled", "small", "refused"])
def test_other_calls_are_as_stock(encodings, case):
    assert_unchanged(*(run[case] for run in encodings))
    assert len(encodings[0]["refused"].value) == 5


def test_past_int_max_pixels_in_bounded_memory(encodings):
    stock, patched = encodings
    assert "allocate" in stock["past_int_max"].error
    outcome = patched["past_int_max"]
    assert outcome.value == (2049, stock["one_wide_mask"].value, True), outcome.trace


def test_a_gpus_launches_and_syncs_go_by_pieces_and_not_by_masks(encodings, forks):
    outcome = forks["gpu_costs"]
    assert outcome.error is None, outcome.trace
    for count, pieces in ((16, 1), (64, 4)):
        ops, syncs, result = outcome.value[count]
        stock_ops, stock_syncs, expected = encodings[0]["costs"].value[count]
        assert result == expected
        assert ops <= 6 * pieces < stock_ops and syncs == 2 * pieces < stock_syncs
    assert outcome.ran["encode_masks/torch"]
    assert forks["gpu_noise"].value[0] == encodings[0]["noise"].value[0]


def test_each_mutant_gets_its_own_result_and_a_copy_is_still_fast(forks):
    outcome = forks["mutants"]
    assert outcome.error is None, outcome.trace
    assert outcome.value["copy, fast"] == 1 and outcome.value["declined"] >= 20
    assert not outcome.value["fast"] and outcome.ran["repaired mask_to_rle"] > 10


def test_passing_a_gpus_limit_is_logged_only_where_stock_would_fail(forks):
    assert forks["gpu_limit"].error is None, forks["gpu_limit"].trace
    under, without_a_limit, (past,) = forks["gpu_limit"].value
    assert under == without_a_limit == [] and "are past the stock code's limit" in past


def test_every_patch_of_the_models_applies(models):
    own = patches(models[1], "predict_masks") + patches(models[1], "SamPredictor.predict")
    assert [patch["state"] for patch in own] == ["applied"] * 5


def without_rows(results):
    if isinstance(results, dict):
        return {key: value[:0] for key, value in results.items()}
    if isinstance(results, (list, tuple)):
        return [without_rows(part) for part in results]
    return results[:0]


def outcomes(models, case, crash):
    """The patched result of no prompts, and stock's of two, which the patched one equals."""
    stock, patched = models
    assert_unchanged(stock[case], patched[case])
    assert crash in stock[f"{case}_of_none"].error
    outcome = patched[f"{case}_of_none"]
    assert outcome.error is None, outcome.trace
    assert outcome.ran.starting_with("repaired")
    return outcome.value, stock[case].value


RESHAPE, ASSERTION = "cannot reshape tensor of 0 elements", "AssertionError"


@pytest.mark.parametrize(
    ("case", "crash"),
    [
        ("sam_boxes", RESHAPE),
        ("sam_points_and_masks", RESHAPE),
        ("sam_one_box", "Sizes of tensors must match"),
        ("sam2_boxes", ASSERTION),
        ("sam2_points_and_masks", ASSERTION),
    ],
)
def test_no_prompts_give_no_masks(models, case, crash):
    found, usual = outcomes(models, case, crash)
    assert_same(found, without_rows(usual))


@pytest.mark.parametrize(("case", "crash"), [("sam_forward", RESHAPE), ("sam2_batch", ASSERTION)])
def test_the_other_images_of_a_batch_keep_their_masks(models, case, crash):
    found, (first, second) = outcomes(models, case, crash)
    assert_same(found, [without_rows(first), second])


@pytest.mark.parametrize(("name", "crash"), [("sam", RESHAPE), ("sam2", ASSERTION)])
def test_fine_tuning_on_no_prompts_gives_each_weight_a_zero_gradient(models, name, crash):
    found, usual = outcomes(models, f"{name}_fine_tuning", crash)
    assert found["loss"] == found["largest"] == 0 < usual["largest"]
    assert found["reached"] == usual["reached"]


def test_no_box_beside_points_keeps_its_error(models):
    stock, patched = (run["no_box_beside_points"] for run in models)
    assert patched.error == stock.error and "Sizes of tensors must match" in stock.error


def test_attention_is_never_given_an_empty_batch(models):
    assert models[1]["batches_given_to_attention"].value == [1, 2]


@pytest.mark.parametrize("case", ["traced", "compiled"])
def test_captured_decoders_are_stocks(models, case):
    stock, patched = (run[case] for run in models)
    assert_unchanged(stock, patched)
    assert not patched.ran

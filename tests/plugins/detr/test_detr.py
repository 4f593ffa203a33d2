"""DETR's family: the matcher, the box losses and the decoder. `TEST_FULL_SIZE=1` has 2,500 boxes."""

import functools
import json
import os
import re

import pytest

from support import memory, processes
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("linux")

NO_MEMORY = "out of memory"
FORK = processes.TESTS / "plugins" / "detr" / "stand_in"
CROWD = "2,500" if os.environ.get("TEST_FULL_SIZE") else "600"

#: What one case frees must go back to the system, or the next case's cap would be looser.
STRICT = {**memory.STRICT, "MALLOC_MMAP_THRESHOLD_": 2**17}

#: Each scenario, with its framework and the cases that share a process.
SCENARIOS = {
    "transformers": (
        "transformers",
        "matchers matchers_under_autocast box_losses steps grounding_dino",
    ),
    "trouble": ("transformers", ""),
    "fork": ("transformers", ""),  # for SciPy
    "rfdetr": ("rfdetr", ""),
    "ultralytics": ("ultralytics", ""),
    "mmdet": ("mmdet", "crowd nan_label nan_pixel"),
}


@functools.lru_cache(maxsize=None)
def runs(scenario):
    path = {"PYTHONPATH": FORK} if scenario == "fork" else {}
    cases = SCENARIOS[scenario][1].split()
    name = scenario if scenario in ("trouble", "fork") else f"of_{scenario}"
    return processes.stock_and_patched(f"detr.{name}", *cases, **STRICT, **path)


#: The cases that are not run with transformers 4.
ONLY_IN_TRANSFORMERS_5 = "d_fine", "lw_detr", "grounding_dino", "fused_attention"


def marks_of(scenario, case, *expected):
    marks = [pytest.mark.needs(SCENARIOS[scenario][0])]
    if scenario in ("transformers", "trouble") and case not in ONLY_IN_TRANSFORMERS_5:
        marks.append(pytest.mark.other_releases)
    if "denoising" in expected:
        marks.append(pytest.mark.full_size)
    return marks


def each(names, *rows):
    return pytest.mark.parametrize(names, [pytest.param(*x, marks=marks_of(*x)) for x in rows])


def assert_fast(run, at_least):
    """Grounding DINO's matcher has costs of its own, so it has only the rescue tier."""
    used = [x for x in run["patches"] if x["tier"] and "GroundingDino" not in x["target"]]
    assert {x["tier"] for x in used} == {"fast"} and len(used) >= at_least, used


def assert_rescued(stock, patched, op):
    """It has stock's bits, and stock's random numbers, with and without the cap."""
    assert (stock.error, patched.error) == (None, None), stock.trace + patched.trace
    failure, expected = stock.value
    assert failure == NO_MEMORY
    assert_same(patched.value, [expected] * 2)
    assert patched.ran[f"repaired {op}"], patched.ran


@each(
    ("scenario", "case"),
    *((x, "matchers") for x in ("transformers", "rfdetr", "ultralytics")),
    *((x, "matchers_under_autocast") for x in ("transformers", "ultralytics")),
)
def test_the_solver_is_given_stocks_costs(scenario, case):
    stock, patched = (run[case] for run in runs(scenario))
    assert stock.error is None, stock.trace
    assert_unchanged(stock, patched)
    assert patched.ran["block_cost/torch"] >= 6
    assert not patched.ran.starting_with("declined", "repaired")


@pytest.mark.needs("transformers")
def test_the_box_loss_has_stocks_bits_in_each_dtype():
    stock, patched = (run["box_losses"] for run in runs("transformers"))
    assert stock.error is None, stock.trace
    assert_unchanged(stock, patched)
    assert patched.ran["ImageLoss.loss_boxes"] == 6


@each(("scenario", "patches"), ("transformers", 6), ("rfdetr", 1))
def test_a_step_has_stocks_loss_and_gradients(scenario, patches):
    stock, patched = runs(scenario)
    assert stock["steps"].error is None, stock["steps"].trace
    assert_unchanged(stock["steps"], patched["steps"])
    assert_fast(patched, patches)


@each(
    ("scenario", "case", "op"),
    *(("trouble", x, "denoising") for x in ("rt_detr", "d_fine", "autocast", "fused_attention")),
    ("trouble", "lw_detr", "paired_iou"),
    ("transformers", "grounding_dino", "hungarian"),
    ("mmdet", "crowd", "denoising"),
    ("rfdetr", "crowd", "hungarian"),
    ("ultralytics", "crowd", "hungarian"),
    ("fork", "matcher", "hungarian"),
    ("fork", "matcher_with_an_image_of_one_box_or_as_many_as_queries", "hungarian"),
    ("fork", "diagonal", "paired_iou"),
    ("fork", "decoder", "denoising"),
)
def test_what_does_not_fit_is_rescued(scenario, case, op):
    assert_rescued(*(run[case] for run in runs(scenario)), op)


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("fork", marks=pytest.mark.needs("transformers")),
        pytest.param("of_mmdet", marks=[pytest.mark.needs("mmdet"), pytest.mark.extra]),
    ],
)
def test_queries_are_split_where_two_heads_do_not_fit(scenario):
    case = "two_heads_too_large"
    if scenario == "fork":
        both = runs(scenario)
    else:
        both = processes.stock_and_patched(f"detr.{scenario}", case, **STRICT)
    stock, patched = (run[case] for run in both)
    assert (stock.error, patched.error) == (None, None), stock.trace + patched.trace
    (failure, expected), (found, _) = stock.value, patched.value
    assert failure == NO_MEMORY and patched.ran["repaired attention"] == 1
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    assert found[1] == pytest.approx(expected[1], rel=1e-3)


@pytest.mark.needs("rfdetr")
def test_masks_are_matched_an_image_at_a_time_on_the_batchs_random_points():
    stock, patched = (run["crowd_with_masks"] for run in runs("rfdetr"))
    if any(
        x["state"] == "applied" and "compact" in x["target"] for x in runs("rfdetr")[1]["patches"]
    ):
        pytest.skip("from rfdetr 1.9.2 the costs of masks are not rescued")
    assert_rescued(stock, patched, "hungarian")
    assert not patched.ran["block_cost/torch"]


@each(("scenario", "name"), ("trouble", "image_id 41"), ("mmdet", "1.png"))
@pytest.mark.full_size
def test_the_crowded_image_is_named(scenario, name):
    assert re.search(
        rf"repaired denoising .* Image: {name} \({CROWD} boxes\)", runs(scenario)[1].log
    )


@each(
    ("scenario", "case", "note"),
    ("trouble", "nan_label", r"box 4 of image_id 41 \(7 boxes\) is not finite"),
    ("trouble", "negative_size", r"box 4 of image_id 41 \(7 boxes\) has a negative size"),
    ("trouble", "nan_pixel", r"predictions are NaN .* pixels .* Image: image_id 41 \(0 boxes\)$"),
    ("trouble", "nan_weight", r"predictions are NaN .* diverged.* float32\.$"),
    ("trouble", "nan_pair", r"predictions are NaN .* diverged.* float32\.$"),
    ("mmdet", "nan_label", r"box 4 of 1\.png \(7 boxes\) is not finite"),
    ("mmdet", "nan_pixel", r"predictions are NaN .* Image: 1\.png \(7 boxes\)$"),
)
def test_nan_still_raises_and_is_explained(scenario, case, note):
    stock, patched = (run[case].error for run in runs(scenario))
    own, added = patched.split("\ntritonsafe: ")
    assert own.strip() == stock.strip() and re.search(note, added.strip())


@each(
    ("scenario", "case", "reason"),
    ("fork", "matcher_that_mixes_images", "1,500 boxes cannot be rescued: .* rules of its own"),
    ("fork", "diagonal_that_mixes_pairs", "matches cannot be rescued: .* rules of its own"),
    ("fork", "decoder_with_statistics", "queries cannot be rescued: .* keep statistics"),
)
def test_code_that_cannot_be_split_is_not(scenario, case, reason):
    stock, patched = runs(scenario)
    assert stock[case].value == NO_MEMORY and patched[case].value in (NO_MEMORY, None)
    assert re.search(reason, patched[case].error or patched.log)
    assert not patched[case].ran.starting_with("repaired")


@pytest.mark.needs("transformers")
def test_dropout_among_the_weights_is_repeated_in_the_backward_pass():
    stock, patched = (run["dropout_among_the_weights"] for run in runs("fork"))
    assert stock.value == NO_MEMORY and patched.ran["repaired denoising"] == 2
    slope, length = patched.value
    assert slope == pytest.approx(length, rel=1e-4)


@pytest.mark.needs("transformers")
def test_status_finds_a_fork_and_runs_no_script(tmp_path):
    script = "open('ran', 'w')\ndef loss(a, b): return torch.diag(iou(a, b))"
    others = "mmdet,ultralytics,sam,torchvision,transformers,rfdetr,doclayout-yolo"
    shown = processes.python(
        *("-m", "tritonsafe", "status", "--json"),
        cwd=processes.write(tmp_path, {"train.py": script}),
        PYTHONPATH=FORK,
        TRITONSAFE_DISABLE=others,
    ).stdout
    found = json.loads(shown)
    (verdict,) = (x for x in found["verdicts"] if x["framework"] == "detr-family")
    assert verdict["verdict"] == "partly protected"
    assert "Pairing.forward: it may not be rescued" in verdict["reasons"][0]
    (patches,) = (x["patches"] for x in found["plugins"] if x["name"] == "detr-family")
    names = "Pairing.forward", "QueryDecoder.forward", "box_loss", "relative_loss"
    states = {x["target"].partition(":")[2]: x["state"] for x in patches}
    assert states == dict.fromkeys(names, "applied") and not (tmp_path / "ran").exists()


@pytest.mark.needs("transformers")
def test_a_built_in_patch_gives_way_to_another_plugins_that_suits_the_code(tmp_path):
    source = """
        from tritonsafe import Intercept, Plugin, Replace
        plugin = Plugin("zoo", [
            Replace("lab.parts.pairing:Pairing.forward", "why", lambda *_: 7),
            Intercept("lab.parts.objective:box_loss", "why", {"absent": abs}),
        ])
    """
    code = """
        import torch, tritonsafe
        tritonsafe.deactivate()
        from lab.parts import objective, pairing
        tritonsafe.activate()
        (own,) = (x for x in tritonsafe.status()["plugins"] if x["name"] == "detr-family")
        print(pairing.Pairing()(1, 2), sorted((x["target"], x["state"]) for x in own["patches"]))
    """
    processes.install_plugin(tmp_path, "zoo", source)
    assert processes.script(tmp_path, code, PYTHONPATH=FORK).stdout.strip() == "7 " + str(
        [
            ("lab.parts.objective:box_loss", "applied"),
            ("lab.parts.objective:relative_loss", "applied"),
            ("lab.parts.pairing:Pairing.forward", "skipped"),
        ]
    )


@pytest.mark.needs("transformers")
def test_one_of_a_forks_patches_is_switched_off_by_its_target():
    code = """if True:
        import torch, lab.parts.objective, tritonsafe
        (own,) = (x for x in tritonsafe.status()["plugins"] if x["name"] == "detr-family")
        print(*(x["state"] for x in own["patches"]))
    """
    off = "lab.parts.objective:box_loss"
    done = processes.python("-c", code, PYTHONPATH=FORK, TRITONSAFE_DISABLE=off)
    assert (done.stdout, done.stderr) == ("disabled applied\n", "")


@pytest.mark.needs("transformers", "dynamo")
@pytest.mark.extra
def test_torch_compile():
    stock, patched = (
        x["compiled"] for x in processes.stock_and_patched("detr.of_transformers", "compiled")
    )
    assert stock.error is None, stock.trace
    assert_unchanged(stock, patched)
    assert patched.ran["block_cost/torch"] and patched.ran["RTDetrLoss.loss_labels_vfl"]


@pytest.mark.needs("transformers", "match_kernel", "gcc")
def test_on_a_gpu():
    cases = "matchers", "matchers_under_autocast", "costs"
    stock, patched = processes.stock_and_patched("detr.of_transformers", *cases, TEST_GPU="sm_80")
    for case in cases[:2]:
        assert stock[case].error is None, stock[case].trace
        assert_unchanged(stock[case], patched[case])
        assert patched[case].ran["ptx block_cost_kernel"] >= 40
    assert_fast(patched, 5)
    assert stock["costs"].value == [(74, 3), (70, 2)]
    assert patched["costs"].value == [(20, 1), (68, 1)]


@pytest.mark.needs("transformers")
def test_the_decoder_is_rescued_on_a_gpu_that_had_room_a_moment_ago():
    case = "memory_taken_between_steps"
    runs = processes.stock_and_patched("detr.of_transformers", case, TEST_GPU="no kernels")
    stock, patched = (run[case] for run in runs)
    assert "CUDA out of memory" in stock.error
    assert patched.error is None, patched.trace
    assert patched.value[1] == pytest.approx(patched.value[0], rel=1e-5)
    assert patched.ran["repaired denoising"] == 1 and "which is more than is free" in runs[1].log


@pytest.mark.needs("transformers")
def test_a_fork_gets_its_own_result():
    found = processes.run_scenario("detr.mutants")
    mutants, edits = found["mutants"], found["edits"]
    assert (mutants.error, edits.error) == (None, None), mutants.trace + edits.trace
    assert mutants.value["rescued"] >= 10
    assert set(edits.value) == {"rescued"} and edits.value["rescued"] >= 4


@pytest.mark.needs("transformers")
def test_one_rank_is_rescued_and_both_end_with_stocks_weights():
    def train(megabytes, **variables):
        done = processes.python(
            "-m", "plugins.detr.scenarios.two_ranks", megabytes, **STRICT, **variables
        )
        return re.findall(r"weights (\w+)", done.stdout), done.stderr

    (first, second), _ = train(10**6, TRITONSAFE_DISABLE=1)
    weights, log = train(170)
    assert weights == [first, second] == [first] * 2
    assert len(re.findall("repaired denoising", log)) == 1


@pytest.mark.needs("transformers", "timm", "accelerate")
@pytest.mark.extra  # common/test_default_settings.py has the same job
def test_the_trainer_ends_with_stocks_weights():
    stock, patched = (run["job"] for run in processes.stock_and_patched("detr.trainer"))
    assert stock.error is None, stock.trace
    assert stock.value[0] != stock.value[1]
    assert_unchanged(stock, patched)
    assert patched.ran["block_cost/torch"] >= 4 and patched.ran["ImageLoss.loss_boxes"] >= 2


@pytest.mark.needs("detr_checkouts")
@pytest.mark.parametrize("folder", os.environ.get("DETR_CHECKOUTS", "").split(os.pathsep))
def test_a_checkout(folder):
    stock, patched = processes.stock_and_patched("detr.checkouts", PYTHONPATH=folder, **STRICT)
    for case in ("matchers", "steps"):
        assert stock[case].error is None, stock[case].trace
        assert_unchanged(stock[case], patched[case])
    assert_fast(patched, 2)
    if "TransformerDecoder.forward" in patched["steps"].ran:  # some checkouts have no such patch
        assert_rescued(stock["crowd"], patched["crowd"], "denoising")
        assert f"Image: image_id 41 ({CROWD} boxes)" in patched.log

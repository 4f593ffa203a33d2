"""The top-k assigners, in the real frameworks.

The GPU is `support.simulated_gpu`.
"""

import functools
import importlib.metadata
import importlib.util
import os

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged
from support.features import each

pytestmark = pytest.mark.needs("linux")


def _version(package):
    """Its version as numbers, read without importing it."""
    if importlib.util.find_spec(package) is None:
        return ()
    names = importlib.metadata.packages_distributions()[package]
    return tuple(int(part) for part in importlib.metadata.version(names[0]).split(".")[:3])


ULTRALYTICS, IS_MMDET_2 = _version("ultralytics"), _version("mmdet")[:1] == (2,)

#: The release that brought each of ultralytics' assigners.
SINCE = {
    "detect": (8,),
    "rotated": (8, 0, 235),
    "own_iou": (8, 0, 235),
    "second_top_k": (8, 4),
    "pose": (8, 4, 180),
    "segment": (8, 4, 190),
}

ASSIGNERS = {
    "ultralytics": [name for name, since in SINCE.items() if since <= max(ULTRALYTICS, (8,))],
    "mmdet": ["sim_ota", "atss", "ddod", "tood", "fcos", "fcos_centres"],
    "super_gradients": ["batched", "one_image"],
    "yolox": ["sim_ota"],
    "torchvision": ["fcos"],
}
MODELS = {
    "ultralytics": [],  # in test_ultralytics.py
    "mmdet": ["atss_model", "fcos_model", "tood_model", "yolox_model"],
    **dict.fromkeys(["super_gradients", "yolox", "torchvision"], ("model",)),
}
if not IS_MMDET_2:
    ASSIGNERS["mmdet"] += ["soft_label", "soft_label_with_masks"]
    MODELS["mmdet"] += ["rtmdet_model"]

#: With the kernels on lists, the most launches and host syncs, at any number of boxes up to a large
#: crowd. The fused assigners stand aside, since a CPU's ties are not CUDA's.
ON_A_GPU = {
    "ultralytics": {"detect": (240, 2), "second_top_k": (285, 3), "rotated": (300, 3)},
    "mmdet": {
        "soft_label": (275, 7),
        "sim_ota": (325, 9),
        "atss": (85, 1),
        "tood": (115, 3),
        "fcos": (10, 0),
    },
    "super_gradients": {"batched": (220, 2)},
    "yolox": {"sim_ota": (270, 6)},
    "torchvision": {"fcos": (25, 0)},
}


def every_framework(test):
    marks = [pytest.param(name, marks=pytest.mark.needs(name)) for name in ASSIGNERS]
    return pytest.mark.parametrize("framework", marks)(test)


CAPPED = {framework: names[:4] for framework, names in ASSIGNERS.items()}


@functools.lru_cache(maxsize=None)
def runs(framework):
    """What is declined comes last, since a patch's reason for that counts only when it is new."""
    cases = [f"{name}_{kind}" for kind in ("scenes", "autocast") for name in ASSIGNERS[framework]]
    cases += [*MODELS[framework], *(f"{name}_capped" for name in CAPPED[framework])]
    cases += [f"{name}_{kind}" for kind in ("few", "nan") for name in ASSIGNERS[framework]]
    cases += ["rtmdet_under_a_cap"] * ("rtmdet_model" in cases)
    return processes.stock_and_patched(f"{framework}.assigners", *cases)


def assert_ours_ran(outcome, calls):
    """Each call of ours ends with `best_pairs`."""
    assert outcome.ran["best_pairs/torch"] + outcome.ran["best_pairs/triton"] >= calls
    assert not [name for name in outcome.ran if name.startswith("declined")]


@each(ASSIGNERS)
def test_every_kind_of_scene_gives_stocks_bits(framework, name):
    stock, patched = (run[f"{name}_scenes"] for run in runs(framework))
    assert_unchanged(stock, patched)
    assert_ours_ran(patched, len(stock.value))
    assert not stock.ran


@each(ASSIGNERS)
def test_one_box_or_a_few(framework, name):
    stock, patched = (run[f"{name}_few"] for run in runs(framework))
    assert_unchanged(stock, patched)
    assert_ours_ran(patched, len(stock.value))


@each(ASSIGNERS)
def test_half_precision_under_autocast(framework, name):
    stock, patched = (run[f"{name}_autocast"] for run in runs(framework))
    assert_unchanged(stock, patched)
    assert_ours_ran(patched, len(stock.value))


@each(ASSIGNERS)
def test_nan_predictions(framework, name):
    """Where stock measures every pair, NaN reaches those that are not listed, so stock runs."""
    stock, patched = (run[f"{name}_nan"] for run in runs(framework))
    assert_unchanged(stock, patched)
    lists_as_stock_does = framework == "ultralytics" and ULTRALYTICS >= (8, 0, 52)
    measures_few = framework == "mmdet" and name in ("atss", "ddod", "fcos", "fcos_centres")
    if lists_as_stock_does or measures_few:
        assert_ours_ran(patched, 1)
    else:  # two cases of one patch have one reason, which counts for the first
        first = {"soft_label_with_masks": "soft_label", "one_image": "batched"}.get(name, name)
        assert any(x.startswith("declined") for x in runs(framework)[1][f"{first}_nan"].ran)


@each(MODELS)
def test_a_models_losses_and_gradients(framework, name):
    stock, patched = (run[name] for run in runs(framework))
    assert_unchanged(stock, patched)
    assert_ours_ran(patched, 2)


@each(CAPPED)
def test_15000_boxes_under_a_cap_that_stops_stock(framework, name):
    stock, patched = (run[f"{name}_capped"] for run in runs(framework))
    assert "can't allocate memory" in stock.error
    assert patched.value is True, patched.trace
    assert_ours_ran(patched, 1)


@each({"mmdet": ["rtmdet_under_a_cap"] * (not IS_MMDET_2)})
def test_rtmdet_takes_a_step_with_15000_boxes(framework, name):
    stock, patched = runs(framework)
    assert "can't allocate memory" in stock[name].error
    assert patched[name].error is None, patched[name].trace
    assert "15,000 boxes x 8,400 anchors need about" in patched.log


@pytest.mark.slow
@pytest.mark.needs("every_kernel", "gcc", "dispatch_modes")
@every_framework
def test_on_a_gpu_the_kernels_give_stocks_bits_in_few_launches_and_syncs(framework):
    names = [name for name in ON_A_GPU[framework] if name in ASSIGNERS[framework]]
    cases = [f"{name}_{kind}" for name in names for kind in ("scenes", "costs")]
    run = processes.run_scenario(f"{framework}.assigners", *cases, TEST_GPU="sm_80")
    stock = processes.run_scenario(
        f"{framework}.assigners", *cases[::2], TEST_GPU="no kernels", TRITONSAFE_DISABLE=1
    )
    for name in names:
        outcome, costs = run[f"{name}_scenes"], run[f"{name}_costs"]
        assert_unchanged(stock[f"{name}_scenes"], outcome)
        kernel = "fcos_kernel" if name == "fcos" else "claim_kernel"
        assert outcome.ran[f"ptx {kernel}"] >= len(outcome.value)
        assert costs.error is None, costs.trace
        most_launches, most_syncs = ON_A_GPU[framework][name]
        for launches, syncs in costs.value[0].values():
            assert launches <= most_launches and syncs <= most_syncs, name


@pytest.mark.slow
@pytest.mark.needs("ultralytics", "dispatch_modes")
def test_a_gpu_has_stocks_ops_with_only_rescues_and_has_ours_without_kernels():
    cases = "ultralytics.assigners", "detect_costs"
    stock = processes.run_scenario(*cases, TEST_GPU="no kernels", TRITONSAFE_DISABLE=1)[
        "detect_costs"
    ]
    never = processes.run_scenario(*cases, TEST_GPU="no kernels", TRITONSAFE_FAST="never")
    assert_unchanged(stock, never["detect_costs"])
    ours = processes.run_scenario(*cases, TEST_GPU="no kernels")["detect_costs"]
    assert_same(ours.value[1], stock.value[1])
    assert ours.ran["box_pairs/torch"] and [syncs for _, syncs in ours.value[0].values()] == [2, 2]


#: The functions that are mutated, the least number of their mutants, and the least share rescued of
#: those that run. SimOTA and RTMDet have no pieces, so a mutant with other rules cannot be.
SURVEYS = {
    "ultralytics": (7, 100, 0.9),
    "mmdet": (8, 400, 0.6),
    "super_gradients": (4, 150, 0.9),
    "yolox": (3, 100, 0.08),
    "torchvision": (1, 60, 0.9),
}


@pytest.mark.slow
@every_framework
def test_each_mutant_gets_its_own_result_and_a_copy_is_still_fast(framework):
    stride = int(os.environ.get("TEST_MUTANT_STRIDE", 3 if framework == "yolox" else 8))
    outcome = processes.run_scenario("common.top_k_forks", framework, TEST_MUTANT_STRIDE=stride)[
        framework
    ]
    assert outcome.error is None, outcome.trace
    (functions, mutants, share), found = SURVEYS[framework], outcome.value
    assert found["copy, fast"] == functions and found["declined"] >= mutants // stride - functions
    assert found["rescued"] >= max(3, share * (found["rescued"] + found["not rescued"]))
    assert not found["fast"]

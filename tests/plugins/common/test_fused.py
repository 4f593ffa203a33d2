"""The fused assigners, as compiled PTX in the real frameworks, beside stock on the simulated GPU.

With `TEST_FULL_SIZE=1` the costs are those of the batches in docs/performance.md, and `-s` shows
them. Stock's assigners then need over 10 GB.
"""

import functools
import os

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged
from support.features import each

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("linux", "match_kernel", "gcc", "dispatch_modes"),
]

#: For each assigner: its kernel, and the most launches and syncs. None is fewer than stock's.
TASK_ALIGNED, DYNAMIC_K = ("task_aligned", 30, 1), ("dynamic_k", 150, 2)
FUSED = {
    "ultralytics": {
        "detect": TASK_ALIGNED,
        "second_top_k": TASK_ALIGNED,
        "rotated": ("task_aligned", None, None),
    },
    "super_gradients": {"batched": TASK_ALIGNED, "one_image": TASK_ALIGNED},
    "mmdet": {"rtmdet": DYNAMIC_K, "rtmdet_ins": ("dynamic_k", None, 2), "yolox": DYNAMIC_K},
    "yolox": {"head": DYNAMIC_K},
    "torchvision": {"fcos": ("fcos", None, None)},
}

#: These heads keep their loop, and the first two have the ops on pairs.
BY_IMAGE = {"atss": "best_pairs", "tood": "best_pairs", "fcos": "fcos"}

FORKS = {
    "ultralytics": {"own_iou_fused_deterministic": "_OwnIou.iou_calculation"},
    "mmdet": {"own_iou": "halved", "own_sampler": "sample", "own_head": "single"},
    "yolox": {"own_loss": "forward"},
}
OTHER_CASES = {"mmdet": ["k_of_16"], "yolox": ["little_room"]}

KINDS = "float32", "float16", "bfloat16", "few", "deterministic"
IS_FULL_SIZE = bool(os.environ.get("TEST_FULL_SIZE"))
COSTS = "full_costs" if IS_FULL_SIZE else "costs"


def kinds_of(name):
    """These two have another head's kernels, so most kinds of input wait for `TEST_FULL_SIZE=1`."""
    return KINDS if IS_FULL_SIZE or name not in ("rtmdet_ins", "yolox") else ["float16"]


def beside_stock(module, *cases):
    return processes.stock_and_patched(module, *cases, TEST_GPU="sm_80")


@functools.lru_cache(maxsize=None)
def runs(framework):
    """What is declined comes last, since a patch's reason for that counts only when it is new."""
    cases = [f"{name}_fused_{x}" for name in FUSED[framework] for x in (*kinds_of(name), COSTS)]
    cases += [f"{name}_fused_nan" for name in FUSED[framework]]
    cases += [*FORKS.get(framework, ()), *OTHER_CASES.get(framework, ())]
    return beside_stock("mmdet.heads" if framework == "mmdet" else f"{framework}.assigners", *cases)


def assert_fused(outcome, kernel, calls):
    assert outcome.ran[f"{kernel}/triton"] >= calls and not outcome.ran[f"{kernel}/torch"]
    assert not [name for name in outcome.ran if name.startswith(("declined", "box_pairs"))]


@pytest.mark.parametrize(
    ("framework", "name", "kind"),
    [
        pytest.param(framework, name, kind, marks=pytest.mark.needs(framework))
        for framework, names in FUSED.items()
        for name in names
        for kind in kinds_of(name)
    ],
)
def test_ties_duplicates_and_empty_images_give_stocks_bits(framework, name, kind):
    stock, fused = (run[f"{name}_fused_{kind}"] for run in runs(framework))
    assert_unchanged(stock, fused)
    assert_fused(fused, FUSED[framework][name][0], len(stock.value) if kind in KINDS[:4] else 1)


@each(FUSED)
def test_nan_is_left_to_the_lists_and_gives_stocks_bits(framework, name):
    stock, fused = (run[f"{name}_fused_nan"] for run in runs(framework))
    assert_unchanged(stock, fused)
    kernel = FUSED[framework][name][0]
    assert bool(fused.ran[f"{kernel}/triton"]) == (kernel == "fcos")
    finder = {"task_aligned": "inside", "dynamic_k": "sweep", "fcos": "fcos"}[kernel]
    assert fused.ran[f"ptx {finder}_kernel"]


def assert_costs(stock, fused, most_launches=None, most_syncs=None):
    assert (stock.error, fused.error) == (None, None), stock.trace + fused.trace
    for size, (costs, result) in fused.value.items():
        usual, expected = stock.value[size]
        print(f"{size}\n  stock {usual}\n  ours  {costs}")
        assert_same(result, expected)
        assert costs.launches <= (most_launches or usual.launches - 1)
        assert costs.deterministic <= (most_launches or usual.deterministic - 1)
        assert costs.syncs + costs.uploads <= (most_syncs or max(1, usual.syncs + usual.uploads))


@each(FUSED)
def test_launches_and_syncs_are_few_and_do_not_grow(framework, name):
    kernel, most_launches, most_syncs = FUSED[framework][name]
    stock, fused = (run[f"{name}_fused_{COSTS}"] for run in runs(framework))
    assert_costs(stock, fused, most_launches, most_syncs)
    assert_fused(fused, kernel, 4)
    (smaller, _), (larger, _) = fused.value.values()
    assert larger.launches <= smaller.launches or not most_launches


@pytest.mark.needs("every_kernel")
@each({"mmdet": BY_IMAGE})
def test_the_heads_that_keep_their_loop_have_fewer_launches_than_stock(framework, name):
    stock, ours = (run[f"{name}_fused_{COSTS}"] for run in by_image())
    assert ours.error is None, ours.trace
    ours.value.pop("few", None)  # with so few boxes, stock's TOOD has fewer
    assert_costs(stock, ours)
    assert ours.ran[f"{BY_IMAGE[name]}/triton"] >= 30


@functools.lru_cache(maxsize=None)
def by_image():
    return beside_stock("mmdet.heads", *(f"{name}_fused_{COSTS}" for name in BY_IMAGE))


@each(FORKS)
def test_a_fork_is_not_fused_and_keeps_its_own_result(framework, name):
    stock, fused = (run[name] for run in runs(framework))
    assert_unchanged(stock, fused)
    assert not fused.ran["task_aligned/triton"] and not fused.ran["dynamic_k/triton"]
    lines = [line for line in runs(framework)[1].log.splitlines() if "is not fused" in line]
    assert sum(f"{FORKS[framework][name]} (fingerprint" in line for line in lines) == 1


@each({"mmdet": ["k_of_16"]})
def test_a_k_whose_ties_are_not_known_is_not_fused(framework, name):
    stock, fused = (run[name] for run in runs(framework))
    assert_unchanged(stock, fused)
    assert not fused.ran["dynamic_k/triton"] and fused.ran["DynamicSoftLabelAssigner.assign"] == 3
    assert runs(framework)[1].log.count("how torch.topk breaks ties for a k of 16") == 1


@each({"yolox": ["little_room"]})
def test_padding_is_not_logged_as_a_crowd(framework, name):
    stock, fused = (run[name] for run in runs(framework))
    assert_unchanged(stock, fused)
    assert_fused(fused, "dynamic_k", 1)


@each({"mmdet": ["crowd"]})
def test_a_crowd_is_logged_as_a_rescue_and_its_image_is_named(framework, name):
    run = processes.run_scenario("mmdet.heads", name, TEST_GPU="sm_80")
    assert run["crowd"].value == ["loss_cls", "loss_bbox"], run["crowd"].trace
    assert_fused(run["crowd"], "dynamic_k", 1)
    (rescue,) = (line for line in run.log.splitlines() if "2 images x 10,000 boxes" in line)
    assert "crowd.png" in rescue and "calm.png" not in run.log
    assert run.log.count("one image has 10,000 boxes") == 1


MODELS = {
    "ultralytics": {"yolo26": "ultralytics.models"},
    "super_gradients": {"model": "super_gradients.assigners"},
    "mmdet": {"yolox_model": "mmdet.assigners"},  # RTMDet's whole job is in test_trials.py
    "yolox": {"model": "yolox.assigners"},
}


@each(MODELS)
def test_a_models_losses_and_gradients(framework, name):
    stock, fused = (run[name] for run in beside_stock(MODELS[framework][name], name))
    assert_unchanged(stock, fused)
    assert_fused(fused, next(iter(FUSED[framework].values()))[0], 2)

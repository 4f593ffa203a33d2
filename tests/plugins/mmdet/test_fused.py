"""The targets of mmdet 3's heads. RTMDet's whole job is in common/test_trials.py."""

import functools

import pytest

from plugins.common.fused import (
    COSTS,
    Assigner,
    FusedTests,
    assert_costs,
    assert_fused,
    assert_model_is_fused,
    beside_stock,
)
from support import processes
from support.compare import assert_unchanged

pytestmark = pytest.mark.needs("mmdet")

#: These heads keep their loop, and the first two have the ops on pairs.
BY_IMAGE = {"atss": "best_pairs", "tood": "best_pairs", "fcos": "fcos"}

#: For each fork, the function that it has changed.
FORKS = {"own_iou": "halved", "own_sampler": "sample", "own_head": "single"}


@functools.lru_cache(maxsize=None)
def by_image():
    return beside_stock("mmdet.heads", *(f"{name}_fused_{COSTS}" for name in BY_IMAGE))


class TestFused(FusedTests):
    scenario = "mmdet.heads"
    assigners = {
        "rtmdet": Assigner("dynamic_k", most_launches=150, most_syncs=2),
        "rtmdet_ins": Assigner("dynamic_k", most_syncs=2, shares_kernels=True),
        "yolox": Assigner("dynamic_k", most_launches=150, most_syncs=2, shares_kernels=True),
    }
    other_cases = [*FORKS, "k_of_16"]

    @pytest.mark.needs("every_kernel")
    @pytest.mark.parametrize("head", BY_IMAGE)
    def test_the_heads_that_keep_their_loop_have_fewer_launches_than_stock(self, head):
        stock, ours = (run[f"{head}_fused_{COSTS}"] for run in by_image())
        assert ours.error is None, ours.trace
        ours.value.pop("few", None)  # with so few boxes, stock's TOOD has fewer
        assert_costs(stock, ours)
        assert ours.ran[f"{BY_IMAGE[head]}/triton"] >= 30

    @pytest.mark.parametrize("fork", FORKS)
    def test_a_fork_is_not_fused_and_keeps_its_own_result(self, fork):
        self.assert_fork_is_not_fused(fork, FORKS[fork])

    def test_a_k_whose_ties_are_not_known_is_not_fused(self):
        stock, fused = self.outcomes("k_of_16")
        assert_unchanged(stock, fused)
        assert not fused.ran["dynamic_k/triton"]
        assert fused.ran["DynamicSoftLabelAssigner.assign"] == 3
        assert self.runs()[1].log.count("how torch.topk breaks ties for a k of 16") == 1

    @pytest.mark.extra
    def test_a_crowd_is_logged_as_a_rescue_and_its_image_is_named(self):
        run = processes.run_scenario("mmdet.heads", "crowd", TEST_GPU="sm_80")
        assert run["crowd"].value == ["loss_cls", "loss_bbox"], run["crowd"].trace
        assert_fused(run["crowd"], "dynamic_k", 1)
        (rescue,) = (line for line in run.log.splitlines() if "2 images x 10,000 boxes" in line)
        assert "crowd.png" in rescue and "calm.png" not in run.log
        assert run.log.count("one image has 10,000 boxes") == 1

    @pytest.mark.extra
    def test_a_models_losses_and_gradients(self):
        assert_model_is_fused("mmdet.assigners", "yolox_model", "dynamic_k")

"""The task-aligned assigners, in any release. Whole models are in test_ultralytics.py."""

import pytest

from plugins.common.top_k import Mutants, TopKTests
from support import processes, releases
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("ultralytics", "linux")

#: Without ultralytics, the tests of its first release are skipped.
RELEASE = releases.installed("ultralytics") or (8,)

#: The release that brought each assigner.
SINCE = {
    "detect": (8,),
    "rotated": (8, 0, 235),
    "own_iou": (8, 0, 235),
    "second_top_k": (8, 4),
    "pose": (8, 4, 180),
    "segment": (8, 4, 190),
}


class TestTopK(TopKTests):
    framework = "ultralytics"
    assigners = [name for name, since in SINCE.items() if since <= RELEASE]
    taking_nan = assigners if RELEASE >= (8, 0, 52) else []
    most_costs = {"detect": (240, 2), "second_top_k": (285, 3), "rotated": (300, 3)}
    mutants = Mutants(functions=7, least_count=100, least_share_rescued=0.9)


@pytest.mark.slow
@pytest.mark.needs("dispatch_modes")
def test_a_gpu_has_stocks_ops_with_only_rescues_and_has_ours_without_kernels():
    cases = "ultralytics.assigners", "detect_costs"
    disabled = processes.run_scenario(*cases, TEST_GPU="no kernels", TRITONSAFE_DISABLE=1)
    stock = disabled["detect_costs"]
    never = processes.run_scenario(*cases, TEST_GPU="no kernels", TRITONSAFE_FAST="never")
    assert_unchanged(stock, never["detect_costs"])
    ours = processes.run_scenario(*cases, TEST_GPU="no kernels")["detect_costs"]
    assert_same(ours.value[1], stock.value[1])
    assert ours.ran["box_pairs/torch"] and [syncs for _, syncs in ours.value[0].values()] == [2, 2]

"""Recognition, tested by mutation: every mutant is declined or gets its own bits."""

import pytest

from support import processes

#: The functions that are mutated, and the least number of mutants.
SURVEYS = {"torchvision": (7, 50), "detectron2": (5, 40), "mmdet": (4, 100)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "framework",
    [
        pytest.param("torchvision", marks=pytest.mark.needs("torchvision")),
        pytest.param("detectron2", marks=pytest.mark.needs("detectron2")),
        pytest.param("mmdet", marks=[pytest.mark.needs("mmdet"), pytest.mark.extra]),
    ],
)
def test_each_mutant_gets_its_own_bits_and_a_copy_is_still_fused(framework):
    outcome = processes.run_scenario("common.forks", framework)[framework]
    assert outcome.error is None, outcome.trace
    functions, mutants = SURVEYS[framework]
    assert outcome.value["copy, fast"] == functions and outcome.value["declined"] >= mutants
    assert outcome.value["rescued"] >= max(mutants / 2, 20 * outcome.value["not rescued"])

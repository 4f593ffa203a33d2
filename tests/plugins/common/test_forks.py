"""Recognition, tested by mutation: every mutant is declined or gets its own bits."""

import pytest

from support import processes

#: The functions that are mutated, and the least number of mutants.
SURVEYS = {"torchvision": (7, 50), "detectron2": (5, 40), "mmdet": (4, 100)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.needs(name)) for name in SURVEYS]
)
def test_each_mutant_gets_its_own_bits_and_a_copy_is_still_fused(framework):
    outcome = processes.run_scenario("common.forks", framework)[framework]
    assert outcome.error is None, outcome.trace
    functions, mutants = SURVEYS[framework]
    assert outcome.value["copy, fast"] == functions and outcome.value["declined"] >= mutants
    assert outcome.value["rescued"] >= max(mutants / 2, 20 * outcome.value["not rescued"])

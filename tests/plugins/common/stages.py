"""The checks that every `test_stages.py` shares.

A stage is a step around the assigner, from the loader to prediction. Its case, in the framework's
`scenarios/stages.py`, runs it with little memory and then with plenty.
"""

import functools
import re

import torch

from plugins.common.scenarios.stages import NO_MEMORY
from support import memory, processes
from support.compare import assert_same

#: A mask that one case frees must go back to the system, or the next case's cap would be looser.
_STRICT = {**memory.STRICT, "MALLOC_MMAP_THRESHOLD_": 2**17}


@functools.lru_cache(maxsize=None)
def runs(scenario):
    """Stock's run of all its cases, and the patched one."""
    return processes.stock_and_patched(scenario, TRITONSAFE_SCRATCH_MB=16, **_STRICT)


def outcomes(scenario, case):
    """Stock's outcome, and the patched one."""
    return [run[case] for run in runs(scenario)]


def assert_rescued(scenario, case, repairs):
    """Stock runs out of memory. The patched run makes these repairs, and has stock's result."""
    stock, patched = outcomes(scenario, case)
    assert (stock.error, patched.error) == (None, None), stock.trace + patched.trace
    failure, expected = stock.value
    rescued, untouched = patched.value
    assert failure == NO_MEMORY
    assert_same(untouched, expected)
    if isinstance(expected, torch.Tensor):  # areas, of masks that round by the number of rows
        assert expected.any() and (rescued - expected).abs().max() <= 1e-4 * expected.max()
    else:
        assert_same(rescued, expected)
    for op in repairs:
        assert patched.ran[f"repaired {op}"], patched.ran
    assert patched.random == stock.random


def assert_absent(scenario, case):
    """The installed release lacks this step, or needs no rescue in it."""
    stock, patched = outcomes(scenario, case)
    assert (stock.error, patched.error) == (None, None), stock.trace + patched.trace
    assert stock.value == "absent"


def assert_too_many_masks_are_explained(scenario, image, setting):
    stock, patched = outcomes(scenario, "too_many_masks")
    assert stock.value == NO_MEMORY
    assert re.search(
        rf"memory.*\s+tritonsafe: the result itself does not fit: .*{image}.*{setting}",
        patched.error,
    )


def assert_stocks_launches_and_syncs(scenario, cases, **variables):
    stock, patched = processes.stock_and_patched(scenario, *cases, TEST_COSTS="fits", **variables)
    for case in cases:
        assert patched[case].value == stock[case].value and stock[case].value[0][0], case


def assert_faulty_labels_are_warned_of(scenario):
    stock, patched = runs(scenario)
    assert patched["warning"].value == stock["warning"].value == 2
    assert "faulty.png (15,000 boxes). The labels may be faulty" in patched.log
    assert "calm.png" not in patched.log


def assert_empty_lists_are_no_objects(scenario):
    stock, patched = runs(scenario)
    refused = stock["empty_lists"]
    assert refused.error or all("Expected target boxes" in x for x in refused.value)
    assert not any(isinstance(x, str) for x in stock["no_rows"].value)
    assert_same(patched["no_rows"].value, stock["no_rows"].value)
    assert_same(patched["empty_lists"].value, stock["no_rows"].value)
    assert patched["empty_lists"].ran["repaired targets"]
    assert not patched["no_rows"].ran["repaired targets"]

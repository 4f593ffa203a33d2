"""The tests that every fused assigner shares: compiled PTX beside stock, on the simulated GPU.

With `TEST_FULL_SIZE=1` the costs are those of the batches in docs/performance.md, and `-s` shows
them. Stock's assigners then need over 10 GB.
"""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged

KINDS = "float32", "float16", "bfloat16", "few", "deterministic"
IS_FULL_SIZE = bool(os.environ.get("TEST_FULL_SIZE"))
COSTS = "full_costs" if IS_FULL_SIZE else "costs"


class Assigner(NamedTuple):
    """A limit of None means fewer than stock's."""

    op: str
    most_launches: int | None = None
    most_syncs: int | None = None
    #: It has another head's kernels, so most kinds of input wait for `TEST_FULL_SIZE=1`.
    shares_kernels: bool = False

    @property
    def kinds(self):
        return ["float16"] if self.shares_kernels and not IS_FULL_SIZE else KINDS


def beside_stock(scenario, *cases):
    return processes.stock_and_patched(scenario, *cases, TEST_GPU="sm_80")


def assert_fused(outcome, op, calls):
    assert outcome.ran[f"{op}/triton"] >= calls and not outcome.ran[f"{op}/torch"]
    assert not outcome.ran.starting_with("declined", "box_pairs")


def assert_costs(stock, fused, most_launches=None, most_syncs=None):
    assert (stock.error, fused.error) == (None, None), stock.trace + fused.trace
    for size, (costs, result) in fused.value.items():
        usual, expected = stock.value[size]
        print(f"{size}\n  stock {usual}\n  ours  {costs}")
        assert_same(result, expected)
        assert costs.launches <= (most_launches or usual.launches - 1)
        assert costs.deterministic <= (most_launches or usual.deterministic - 1)
        assert costs.syncs + costs.uploads <= (most_syncs or max(1, usual.syncs + usual.uploads))


def assert_model_is_fused(scenario, case, op):
    stock, fused = (run[case] for run in beside_stock(scenario, case))
    assert_unchanged(stock, fused)
    assert_fused(fused, op, 2)


@pytest.mark.slow
@pytest.mark.needs("linux", "match_kernel", "gcc", "dispatch_modes")
class FusedTests:
    """A framework's `test_fused.py` has a subclass, which describes one of its scenarios."""

    scenario: str
    assigners: dict[str, Assigner]
    #: Cases for the subclass's own tests, which run last.
    other_cases = ()

    def pytest_generate_tests(self, metafunc):
        if "kind" in metafunc.fixturenames:
            pairs = [(name, kind) for name, x in self.assigners.items() for kind in x.kinds]
            metafunc.parametrize(("name", "kind"), pairs)
        elif "name" in metafunc.fixturenames:
            metafunc.parametrize("name", list(self.assigners))

    @classmethod
    @functools.lru_cache(maxsize=None)
    def runs(cls):
        """What is declined comes last, since a patch's reason for that counts only when it is new."""
        cases = []
        for name, assigner in cls.assigners.items():
            cases += [f"{name}_fused_{kind}" for kind in (*assigner.kinds, COSTS)]
        cases += [f"{name}_fused_nan" for name in cls.assigners]
        return beside_stock(cls.scenario, *cases, *cls.other_cases)

    def outcomes(self, case):
        """Stock's outcome, and the patched one."""
        return [run[case] for run in self.runs()]

    def assert_fork_is_not_fused(self, case, function):
        """It keeps its own result, and the log names the function that it has changed."""
        stock, fused = self.outcomes(case)
        assert_unchanged(stock, fused)
        assert not fused.ran["task_aligned/triton"] and not fused.ran["dynamic_k/triton"]
        lines = [line for line in self.runs()[1].log.splitlines() if "is not fused" in line]
        assert sum(f"{function} (fingerprint" in line for line in lines) == 1

    def test_ties_duplicates_and_empty_images_give_stocks_bits(self, name, kind):
        stock, fused = self.outcomes(f"{name}_fused_{kind}")
        assert_unchanged(stock, fused)
        calls = 1 if kind == "deterministic" else len(stock.value)
        assert_fused(fused, self.assigners[name].op, calls)

    def test_nan_is_left_to_the_lists_and_gives_stocks_bits(self, name):
        stock, fused = self.outcomes(f"{name}_fused_nan")
        assert_unchanged(stock, fused)
        op = self.assigners[name].op
        assert bool(fused.ran[f"{op}/triton"]) == (op == "fcos")
        finder = {"task_aligned": "inside", "dynamic_k": "sweep", "fcos": "fcos"}[op]
        assert fused.ran[f"ptx {finder}_kernel"]

    def test_launches_and_syncs_are_few_and_do_not_grow(self, name):
        assigner = self.assigners[name]
        stock, fused = self.outcomes(f"{name}_fused_{COSTS}")
        assert_costs(stock, fused, assigner.most_launches, assigner.most_syncs)
        assert_fused(fused, assigner.op, 4)
        (smaller, _), (larger, _) = fused.value.values()
        assert larger.launches <= smaller.launches or not assigner.most_launches

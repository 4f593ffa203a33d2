"""The tests that every top-k assigner shares. The GPU is `support.simulated_gpu`."""

import functools
import os
from typing import NamedTuple

import pytest

from support import processes
from support.compare import assert_unchanged


class Mutants(NamedTuple):
    """What the mutants of a framework's assigners must come to."""

    #: The number of functions that are mutated.
    functions: int
    least_count: int
    #: Of those that run. Code that has no pieces cannot rescue a mutant with other rules.
    least_share_rescued: float
    #: Every so many are tried, unless `TEST_MUTANT_STRIDE` is set.
    stride: int = 8


def assert_ours_ran(outcome, calls):
    """Each call of ours ends with `best_pairs`."""
    assert outcome.ran["best_pairs/torch"] + outcome.ran["best_pairs/triton"] >= calls
    assert not outcome.ran.starting_with("declined")


class TopKTests:
    """A framework's `test_top_k.py` has a subclass, which describes its `scenarios/assigners.py`."""

    framework: str
    #: Those of the scenario's assigners that the installed release has.
    assigners: list
    #: Those that measure only the listed pairs in stock too, so that ours takes NaN.
    taking_nan = ()
    #: Two assigners of one patch have one reason to decline, which counts for the first.
    declined_after: dict = {}
    #: The scenario's cases that train a whole model.
    models = ()
    #: Cases for the subclass's own tests, which run last.
    other_cases = ()
    #: With the kernels on lists, an assigner's most launches and host syncs, at any number of boxes
    #: up to a large crowd. The fused assigners stand aside, since a CPU's ties are not CUDA's.
    most_costs: dict
    mutants: Mutants

    def pytest_generate_tests(self, metafunc):
        if "name" in metafunc.fixturenames:
            metafunc.parametrize("name", self.assigners)
        if "capped" in metafunc.fixturenames:
            metafunc.parametrize("capped", self.assigners[:4])

    @classmethod
    @functools.lru_cache(maxsize=None)
    def runs(cls):
        """What is declined comes last, since a patch's reason for that counts only when it is new."""
        cases = [f"{name}_{kind}" for kind in ("scenes", "autocast") for name in cls.assigners]
        cases += cls.models
        cases += [f"{name}_capped" for name in cls.assigners[:4]]
        cases += [f"{name}_{kind}" for kind in ("few", "nan") for name in cls.assigners]
        return processes.stock_and_patched(f"{cls.framework}.assigners", *cases, *cls.other_cases)

    def outcomes(self, case):
        """Stock's outcome, and the patched one."""
        return [run[case] for run in self.runs()]

    def assert_stocks_losses_and_gradients(self, model):
        stock, patched = self.outcomes(model)
        assert_unchanged(stock, patched)
        assert_ours_ran(patched, 2)

    def test_every_kind_of_scene_gives_stocks_bits(self, name):
        stock, patched = self.outcomes(f"{name}_scenes")
        assert_unchanged(stock, patched)
        assert_ours_ran(patched, len(stock.value))
        assert not stock.ran

    def test_one_box_or_a_few(self, name):
        stock, patched = self.outcomes(f"{name}_few")
        assert_unchanged(stock, patched)
        assert_ours_ran(patched, len(stock.value))

    def test_half_precision_under_autocast(self, name):
        stock, patched = self.outcomes(f"{name}_autocast")
        assert_unchanged(stock, patched)
        assert_ours_ran(patched, len(stock.value))

    def test_nan_predictions(self, name):
        """Where stock measures every pair, NaN reaches those that are not listed, so stock runs."""
        stock, patched = self.outcomes(f"{name}_nan")
        assert_unchanged(stock, patched)
        if name in self.taking_nan:
            assert_ours_ran(patched, 1)
        else:
            _, first = self.outcomes(f"{self.declined_after.get(name, name)}_nan")
            assert first.ran.starting_with("declined")

    def test_15000_boxes_under_a_cap_that_stops_stock(self, capped):
        stock, patched = self.outcomes(f"{capped}_capped")
        assert "can't allocate memory" in stock.error
        assert patched.value is True, patched.trace
        assert_ours_ran(patched, 1)

    @pytest.mark.slow
    @pytest.mark.needs("every_kernel", "gcc", "dispatch_modes")
    def test_on_a_gpu_the_kernels_give_stocks_bits_in_few_launches_and_syncs(self):
        scenario = f"{self.framework}.assigners"
        names = [name for name in self.most_costs if name in self.assigners]
        cases = [f"{name}_{kind}" for name in names for kind in ("scenes", "costs")]
        run = processes.run_scenario(scenario, *cases, TEST_GPU="sm_80")
        stock = processes.run_scenario(
            scenario, *cases[::2], TEST_GPU="no kernels", TRITONSAFE_DISABLE=1
        )
        for name in names:
            outcome, costs = run[f"{name}_scenes"], run[f"{name}_costs"]
            assert_unchanged(stock[f"{name}_scenes"], outcome)
            kernel = "fcos_kernel" if name == "fcos" else "claim_kernel"
            assert outcome.ran[f"ptx {kernel}"] >= len(outcome.value)
            assert costs.error is None, costs.trace
            most_launches, most_syncs = self.most_costs[name]
            for launches, syncs in costs.value[0].values():
                assert launches <= most_launches and syncs <= most_syncs, name

    @pytest.mark.slow
    @pytest.mark.mutants
    def test_each_mutant_gets_its_own_result_and_a_copy_is_still_fast(self):
        functions, least_count, least_share, stride = self.mutants
        stride = int(os.environ.get("TEST_MUTANT_STRIDE", stride))
        run = processes.run_scenario(
            "common.top_k_forks", self.framework, TEST_MUTANT_STRIDE=stride
        )
        outcome = run[self.framework]
        assert outcome.error is None, outcome.trace
        found = outcome.value
        assert found["copy, fast"] == functions
        assert found["declined"] >= least_count // stride - functions
        assert found["rescued"] >= max(3, least_share * (found["rescued"] + found["not rescued"]))
        assert not found["fast"]

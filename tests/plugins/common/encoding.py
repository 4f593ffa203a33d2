"""The tests that every framework's encoding of masks shares. See `scenarios/encoding.py`."""

import pytest

from plugins.common import stages
from support import features
from support.compare import assert_unchanged

#: The inputs of `scenarios.encoding.taken`.
TAKEN = 9


def calls_of(op, outcome):
    return sum(outcome.ran[name] for name in outcome.ran if name.startswith(f"{op}/"))


def assert_only_the_copy_is_fast(outcome, least):
    assert outcome.error is None, outcome.trace
    copy, *mutants = outcome.value
    assert copy and len(mutants) >= least and not any(mutants)


class EncodingTests:
    #: It has the cases of the framework's `scenarios/evaluation.py`.
    scenario: str
    least_mutants: int

    def outcomes(self, case):
        return stages.outcomes(self.scenario, case)

    def test_encodings_are_stocks(self):
        stock, patched = self.outcomes("encoded")
        assert_unchanged(stock, patched)
        assert calls_of("encode_masks", patched) >= TAKEN
        assert not patched.ran.starting_with("declined")

    def test_other_masks_get_stocks_result_or_error(self):
        stock, patched = self.outcomes("left_to_stock")
        assert_unchanged(stock, patched)
        assert not calls_of("encode_masks", patched)
        assert "Error" not in stock.value["two values"] and "Error" in stock.value["flat"]

    def test_each_mutant_gets_its_own_result(self):
        assert_only_the_copy_is_fast(self.outcomes("encoding_mutants")[1], self.least_mutants)

    @pytest.mark.needs("dispatch_modes", "gcc")
    def test_only_runs_cross_from_a_gpu_at_a_cost_that_does_not_grow(self):
        stock, patched = self.outcomes("encoded_on_a_gpu")
        assert (stock.error, patched.error) == (None, None), stock.trace + patched.trace
        (stock_costs, expected), (costs, results) = stock.value, patched.value
        assert results == expected
        for count, (_, _, sent, result) in costs.items():
            assert result == stock_costs[count][3]
            assert 20 * sent < count * 200 * 230 <= stock_costs[count][2]
        assert patched.ran["encode_masks/triton"] or not features.has("every_kernel")
        assert costs[12][:2] == costs[24][:2]

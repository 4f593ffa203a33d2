"""The checks that every `test_no_objects.py` shares.

A case returns the outcome of each kind of batch, which is a string if that batch failed.
"""

from support import processes
from support.compare import assert_same


def failures(outcome):
    assert outcome.error is None, outcome.trace
    return {batch: found for batch, found in outcome.value.items() if isinstance(found, str)}


def assert_mended(runs, case, batches, error, repairs):
    """Stock fails on just these batches, with that error. The others keep stock's bits.

    `repairs` has the count of each op that is repaired. Returns the patched outcomes.
    """
    stock, patched = (run[case] for run in runs)
    assert list(failures(stock)) == batches, failures(stock)
    assert all(error in stock.value[batch] for batch in batches), failures(stock)
    assert failures(patched) == {}
    for batch in stock.value.keys() - batches:
        assert_same(patched.value[batch], stock.value[batch], batch)
    made = {x[len("repaired ") :]: patched.ran[x] for x in patched.ran.starting_with("repaired")}
    assert made == repairs
    return patched.value


def sweep(scenario, *cases):
    """The batches that each case still fails on. With no `cases`, all of them run."""
    run = processes.run_scenario(scenario, *cases, TRITONSAFE_FAST="auto")
    outcomes = {name: x for name, x in run.outcomes.items() if name not in ("trials", "patches")}
    assert outcomes
    return {name: failures(x) for name, x in outcomes.items() if failures(x)}

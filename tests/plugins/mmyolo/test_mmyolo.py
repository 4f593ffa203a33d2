import importlib.metadata
import re

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("mmyolo", "second_device_allocator", "dispatch_modes")


@pytest.fixture(scope="module")
def patched():
    return processes.run_scenario("mmyolo.assigners")


@pytest.fixture(scope="module")
def runs(patched):
    return processes.run_scenario("mmyolo.assigners", TRITONSAFE_DISABLE=1), patched


@pytest.fixture(scope="module")
def has_the_fault():
    return importlib.metadata.version("mmyolo").startswith("0.2.")


@pytest.mark.other_releases
def test_only_a_release_with_the_fault_is_patched(patched, has_the_fault):
    (patch,) = (x for x in patched["patches"] if "BatchYOLOv7Assigner" in x["target"])
    assert patch["state"] == ("applied" if has_the_fault else "skipped")
    assert patched["on_another_device"].error is None, patched["on_another_device"].trace


@pytest.mark.other_releases
def test_status_does_not_call_it_protected():
    code = "import plugins.mmyolo.scenarios.assigners, runpy; runpy.run_module('tritonsafe', None, '__main__')"
    shown = processes.python("-c", code, "status", check=False).stdout
    assert re.search(r"mmyolo [\d.]+.*not protected", shown), shown
    assert "BatchTaskAlignedAssigner.forward, BatchATSSAssigner.forward" in " ".join(shown.split())


@pytest.mark.parametrize("case", ["on_the_cpu", "costs"])
def test_one_device_keeps_its_bits_and_its_ops(runs, case):
    assert_unchanged(*(run[case] for run in runs))


def test_another_device_gives_what_the_cpu_gives(runs, has_the_fault):
    stock, patched = (run["on_another_device"] for run in runs)
    expected = runs[0]["on_the_cpu"].value
    assert all(len(level) for level in expected["mlvl_priors"])
    assert patched.error is None, patched.trace
    assert_same(patched.value, expected)
    if has_the_fault:
        assert "indices should be either on cpu" in stock.error
        assert patched.ran == {"repaired index": 2}  # one for each image that has objects
    else:
        assert_unchanged(stock, patched)

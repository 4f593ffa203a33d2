"""A loader that is short of shared memory or descriptors gives the batches of one that is not."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import features, processes

pytestmark = pytest.mark.needs("own_shm", "untyped_storage")

PROGRAM = Path(__file__).parent / "programs" / "loaders.py"

MEMORY, FILES = "a loader's shared memory", "a loader's open files"
REMEDIES = {MEMORY: "--shm-size", FILES: "ulimit -n"}
DEATHS = {MEMORY: "unable to allocate shared|[Bb]us error", FILES: "Too many open files|ancdata"}

#: For each case of the program: what is short, and where some of the tensors must then be.
USUAL = {
    "stacked_images": ([MEMORY], "memfd"),
    "listed_images": ([MEMORY], "memfd"),
    "racing_workers": ([MEMORY], "memfd"),
    "views_without_memory": ([MEMORY], "memfd"),
    "views_of_one_table": ([MEMORY], "memfd"),
    "pinned": ([MEMORY], "private"),
    "kept_targets": ([FILES], "private"),
    "one_large_batch": ([FILES], "private"),
    "views_without_files": ([FILES], "private"),
    "shared_on_purpose": ([FILES], "private"),
}
#: Stock does not need to run out in these.
OTHERS = ["plenty", "fault", "a_table_that_changes", "a_queue_of_the_programs", "suspended_rival"]
SPAWNED = {"spawn": ([FILES, MEMORY], "memfd")}
EXTRA = {
    "many_stacked_fields": ([FILES], "private"),
    "no_memfd": ([MEMORY], "private"),
    "file_system": ([MEMORY], "memfd"),
    "soft_limit": ([FILES], "private"),
    "cached_targets": ([FILES], "private"),
    "forkserver": ([FILES, MEMORY], "memfd"),
    "spawn_with_shared": ([FILES], "private"),
}


def run(cases, **variables):
    done = subprocess.run(
        [*features.with_own_mounts(), sys.executable, str(PROGRAM), *cases],
        env=processes.environment(**variables),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def wanted_stock_and_ours(cases, others=()):
    wanted = run([*cases, *others], PLENTY=1, TRITONSAFE_DISABLE=1)
    return wanted, run(cases, TRITONSAFE_DISABLE=1), run([*cases, *others])


@pytest.fixture(scope="module")
def runs():
    return wanted_stock_and_ours([*USUAL, *SPAWNED], OTHERS)


def assert_same_batches(runs, name):
    wanted, ours = runs[0][name], runs[2][name]
    assert wanted["status"] == 0, wanted["log"]
    assert ours["status"] == 0, ours["log"]
    assert ours["digest"] == wanted["digest"]
    return ours


def assert_repaired(runs, name, shortages, place):
    stock, ours = runs[1][name], assert_same_batches(runs, name)
    assert stock["status"] and re.search("|".join(map(DEATHS.get, shortages)), stock["log"])
    assert ours["repairs"] == shortages and place in ours["places"]
    lines = sorted(ours["log"].splitlines())
    assert len(lines) == len(shortages), lines
    for line, shortage in zip(lines, shortages):
        assert line.startswith(f"tritonsafe: repaired {shortage}") and REMEDIES[shortage] in line


@pytest.mark.parametrize("name", [*USUAL, *SPAWNED])
def test_stock_dies_and_we_give_its_batches(runs, name):
    assert_repaired(runs, name, *{**USUAL, **SPAWNED}[name])


@pytest.mark.parametrize("name", ["plenty", "suspended_rival", "a_queue_of_the_programs"])
def test_what_fits_goes_as_in_stock(runs, name):
    ours = assert_same_batches(runs, name)
    assert (ours["places"], ours["repairs"], ours["log"]) == (runs[0][name]["places"], [], "")


def test_an_earlier_copy_is_not_used_once_its_original_has_changed(runs):
    assert assert_same_batches(runs, "a_table_that_changes")["repairs"] == [MEMORY]


def test_a_fault_of_ours_leaves_stock(runs):
    assert "descriptors is off, because it raised" in assert_same_batches(runs, "fault")["log"]


@pytest.mark.extra
def test_other_ways_to_load():
    runs = wanted_stock_and_ours(EXTRA)
    for name, expected in EXTRA.items():
        assert_repaired(runs, name, *expected)


@pytest.mark.extra
@pytest.mark.needs("torchvision", "dynamo")
def test_torchvisions_subclasses():
    assert_repaired(wanted_stock_and_ours(["torchvision"]), "torchvision", [MEMORY], "memfd")


@pytest.mark.extra
@pytest.mark.needs("custom_ops")
def test_a_loop_under_torch_compile():
    found = run(["compiled"])["compiled"]
    assert found["status"] == 0 and found["repairs"] == [MEMORY], found["log"]


@pytest.mark.extra
def test_one_name_switches_it_off():
    found = run(["listed_images", "kept_targets"], TRITONSAFE_DISABLE="_StorageBase._new_shared")
    for case, shortage in zip(found.values(), (MEMORY, FILES)):
        assert case["status"] and re.search(DEATHS[shortage], case["log"])


@pytest.mark.extra
def test_a_repair_can_be_forbidden():
    found = run(["stacked_images", "kept_targets", "spawn"], TRITONSAFE_ON_REPAIR="raise")
    for case in found.values():
        assert case["status"] and "TRITONSAFE_ON_REPAIR=raise stopped a repair" in case["log"]


@pytest.mark.extra
def test_the_report_has_one_line_for_all_workers(tmp_path):
    run(["racing_workers"], TRITONSAFE_REPORT=tmp_path)
    (report,) = tmp_path.glob("repairs-*.jsonl")
    assert json.loads(report.read_text())["op"] == MEMORY

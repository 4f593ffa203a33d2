"""However a plain loop ends, its record says on which batch."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest

from support import features
from support.endings import endings, why
from tritonsafe._record import folders, slots

pytestmark = pytest.mark.needs("linux")

PROGRAM = Path(__file__).parent / "programs" / "loops.py"

CASES = re.findall(r"^def case_(\w+)", PROGRAM.read_text(), re.MULTILINE)
BATCH = ["20.jpg", "21.jpg"]


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    yield endings(PROGRAM, folder, *CASES, TRITONSAFE_CACHE=folder / "cache")
    for name in CASES if folders.in_memory() else ():
        for moved in folders.in_memory().glob(f"{folders.tag(folder / name / 'report')}*"):
            moved.unlink()


def record_of(found):
    (path,) = (found.folder / "report").glob("*.record")
    return path


def test_a_healthy_run(ending):
    found = ending("healthy")
    assert (found.status, found.log, found.run["cause"]) == (0, "", None)
    assert (found.run["state"], found.run["step"]) == ("exited", 16)
    assert (found.folder / "threads").read_text() == "1"


@pytest.mark.parametrize("case", ["healthy", "secret_in_an_error"])
def test_a_record_is_small_and_private(ending, case):
    path = record_of(ending(case))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and path.stat().st_size < 300_000
    assert b"hunter2" not in path.read_bytes() and b"21.jpg" in path.read_bytes()


def test_sigterm(ending):
    found = ending("terminated")
    assert (found.run["state"], found.names(), found.run["cause"]) == ("killed", BATCH, None)


def test_one_huge_image(ending):
    found = ending("one_huge_image")
    assert (found.run["cause"]["kind"], found.culprit) == ("pixels", "21.jpg")
    assert "it has 500 x 400 pixels" in found.text


@pytest.mark.parametrize(
    ("case", "state"),
    [
        ("killed_in_loading", "killed"),
        ("stuck_in_loading", "stalled"),
        ("spawned_worker_hangs", "stalled"),
        ("ctrl_c", "interrupted"),
    ],
)
def test_the_sample_that_was_being_loaded(ending, case, state):
    found = ending(case)
    assert (found.run["state"], found.names(), found.culprit) == (state, BATCH, "21.jpg")
    assert "21.jpg" in found.last_line and "tritonsafe:" not in found.log


def test_a_step_that_hangs_and_not_what_its_worker_has_gone_on_to(ending):
    found = ending("stuck_in_a_step")
    assert (found.run["state"], found.names()) == ("stalled", BATCH)
    assert found.run["processes"][0]["idle_seconds"] >= 3


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("leak", "over 9 epochs"),
        ("leak", "in the main process"),
        ("leak_in_a_worker", "in the workers"),
    ],
)
def test_memory_that_grew(ending, case, words):
    found = ending(case)
    assert found.run["cause"]["kind"] == "memory_growth" and words in found.text


def test_out_of_memory_names_the_huge_image_and_not_its_more_crowded_mate(ending):
    found = ending("out_of_memory")
    assert found.log.splitlines()[-1].startswith("[21] 21.jpg is unusual: it has 500 x 400 pixels")
    assert (found.run["state"], found.culprit) == ("error", "21.jpg")


def test_an_exit_on_a_loss_that_is_not_finite(ending):
    found = ending("exit_on_nan")
    assert (found.status, found.run["state"], found.culprit) == (1 << 8, "failed", "21.jpg")
    assert found.log.endswith("21.jpg (3 objects): a box has no area (row 1: 1, 1, 1, 5).\n")


def test_pythons_own_exit(ending):
    found = ending("builtin_exit")
    assert (found.status, found.run["state"], found.names()) == (2 << 8, "failed", BATCH)


def test_an_exit_that_is_caught_is_not_the_end(ending):
    assert (ending("caught_exit").status, ending("caught_exit").run["state"]) == (0, "exited")


def test_a_later_death_names_the_batch_at_which_nan_began(ending):
    found = ending("dies_of_nan_later")
    ours = found.log.partition("AssertionError: NaN")[2]
    assert "at step 11" in ours and "21.jpg (3 objects): a box has no area" in ours
    assert "22.jpg" not in found.log + found.text and found.culprit == "21.jpg"
    (death,) = (json.loads(x.read_text()) for x in found.folder.glob("report/deaths-*"))
    assert [(x["role"], x["culprit"]["name"]) for x in death["batches"]] == [
        ("not_finite", "21.jpg")
    ]


def test_a_nan_that_has_passed_is_not_the_cause(ending):
    found = ending("killed_long_after_a_nan")
    assert found.run["cause"] is None and "The weights were finite again by step" in found.text


def test_an_error_in_a_child_process(ending):
    found = ending("error_in_a_child_process")
    assert (found.run["state"], found.names()) == ("error", BATCH) and "21.jpg" in found.log


def test_a_streams_worker_is_named(ending):
    assert "is that of worker 1 (pid" in ending("a_streams_worker_hangs").last_line


def test_nan_is_traced_to_its_rank(ending):
    found = ending("nan_on_one_rank")
    assert (found.run["nan"]["rank"], found.culprit) == (1, "21.jpg")
    assert "may be in another rank's batch" in found.log


def test_the_rank_that_was_killed_and_not_the_one_that_noticed(ending):
    found = ending("one_rank_is_killed")
    assert [x["state"] for x in found.run["processes"]] == ["error", "killed"]
    assert (found.run["suspects"], found.names(1)) == ([1], ["21.jpg", "23.jpg"])


def test_one_ranks_worker_hangs(ending):
    found = ending("one_ranks_worker_hangs")
    assert (found.run["suspects"], found.culprit) == ([1], "21.jpg")


@pytest.mark.skipif(features.TORCH < (1, 11), reason="this torch has no static_graph")
def test_an_empty_rank_under_a_static_graph(ending):
    found = ending("empty_rank_with_static_graph")
    log = (found.folder / "rank1.log").read_text()
    assert "one step late. The batch at fault was:\n  [21] 21.jpg (0 objects)" in log
    assert "23.jpg" not in log and "static_graph=True counts on the same graph" in log
    assert (found.run["suspects"], found.culprit) == ([1], "21.jpg")


def test_the_cause_comes_after_the_summaries(ending):
    log = ending("crash_after_a_repair").log
    assert "repairs in this process" in log
    assert log.splitlines()[-1].startswith(
        "Nothing is unusual in its objects or pixels beside the 10"
    )


def test_the_off_switch(ending):
    found = ending("switched_off")
    assert found.run is None and not (found.folder / "report").exists()


@pytest.mark.parametrize("case", ["disk_fills_up", "slow_disk"])
def test_a_bad_disk_moves_the_record_to_memory(ending, case):
    found = ending(case)
    assert (found.status, found.names()) == (9, BATCH)
    assert found.log.count("is not in TRITONSAFE_REPORT") == 1
    assert not os.listdir(found.folder / "report")


def test_a_slow_disk_is_left_after_two_writes(ending):
    assert (ending("slow_disk").folder / "slow writes").read_text() == "xx"


def test_a_folder_that_cannot_be_made(ending):
    found = ending("no_folder")
    (moved,) = folders.in_memory().glob(f"{folders.tag(found.folder / 'report')}*")
    assert found.status == 9 and "21.jpg" in why(moved).stdout


def test_a_run_that_can_write_nowhere_goes_on(ending):
    assert ending("no_file_may_grow").log.endswith("finished\n")


def test_a_run_with_a_report_folder_is_found_without_it(ending):
    found = ending("terminated")
    done = why("--run", found.run["id"], TRITONSAFE_CACHE=found.folder.parent / "cache")
    assert done.stdout.startswith("Other runs") and done.stdout.endswith(found.text)


def test_the_command_needs_no_torch(ending, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    found = ending("terminated")
    assert why(found.folder / "report", PYTHONPATH=tmp_path).stdout == found.text


def test_the_ranks_of_other_machines(ending, tmp_path):
    """A copy has no lock, and its header is given another machine's name."""
    for path in (ending("one_ranks_worker_hangs").folder / "report").glob("*.record"):
        record = bytearray(path.read_bytes())
        header = slots.read(bytes(record), slots.HEADER)
        header.update(host=f"node{header['rank']}", boot="another")
        framed = slots.frame(slots.HEADER, slots.encode(header))
        record[slots.HEADER.offset : slots.HEADER.offset + len(framed)] = framed
        (tmp_path / path.name).write_bytes(record)
    text = why(tmp_path).stdout
    assert "Rank 1 (node1" in text and "may be stalled or dead" in text
    assert "Rank 1 is behind." in text and "21.jpg for" in text.splitlines()[-1]
    next(tmp_path.iterdir()).unlink()
    assert "There is no record here of 1 rank" in why(tmp_path).stdout


def test_files_that_are_not_whole_records(ending, tmp_path):
    whole = record_of(ending("terminated")).read_bytes()
    newer = whole.replace(b"record 1", b"record 2", 1)
    for number, content in enumerate([b"", b"text", whole[:1100], newer]):
        (tmp_path / f"run-0000000{number}.record").write_bytes(content)
    os.mkfifo(tmp_path / "run-00000009.record")
    done = why(tmp_path)
    assert done.returncode == 1 and done.stderr.count("left out") == 4
    assert "needs a newer tritonsafe" in done.stderr and "no record of any run" in done.stderr
    assert why(tmp_path / "absent").returncode == 2


@pytest.mark.parametrize(
    ("job", "state", "kind"), [("nan", "exited", "label"), ("hang", "silent", "loading")]
)
def test_records_of_version_1(tmp_path, job, state, kind):
    shutil.unpack_archive(Path(__file__).parent / "stored" / "version_1.tar.gz", tmp_path)
    run = json.loads(why(tmp_path / job, "--json").stdout)["run"]
    assert (run["cause"]["kind"], run["cause"]["sample"]["name"]) == (kind, "21.jpg")
    assert [x["state"] for x in run["processes"]] == [state, state]
    assert all(x["step"] and x["batches"] and x["memory"] for x in run["processes"])

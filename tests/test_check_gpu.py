"""tools/check_gpu.py: how it runs its stages, and a rehearsal of those that no other test covers."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from support import processes
from tritonsafe_bench import cases

pytestmark = pytest.mark.needs("linux")

TOOL = processes.ROOT / "tools" / "check_gpu.py"


@pytest.fixture
def tool(monkeypatch):
    spec = importlib.util.spec_from_file_location("check_gpu", TOOL)
    monkeypatch.setitem(sys.modules, "check_gpu", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["check_gpu"])
    return sys.modules["check_gpu"]


def outcomes(folder):
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["version"] == 1
    return [step["outcome"] for step in summary["steps"]]


def test_each_stage_ends_within_nine_minutes(tool):
    for steps in tool.stages(is_rehearsal=False).values():
        assert sum(step.seconds + tool.GRACE_SECONDS for step in steps) < 9 * 60


def test_the_stages_have_every_group_of_the_bench(tool):
    assert sorted([*tool.FIRST_GROUPS, *tool.OTHER_GROUPS.split()]) == sorted(cases.op_names())
    assert cases.op_names()[:3] == list(tool.FIRST_GROUPS)


def test_no_failure_stops_what_follows_it(tool, tmp_path, monkeypatch):
    hangs = "import os, signal, time; signal.signal(2, signal.SIG_IGN); print(os.getpid()); time.sleep(99)"
    reads = "import shutil; shutil.copy('summary.json', 'so_far.json')"
    every = {
        "first": [
            tool.Step("aborts", ["-c", "import os; os.kill(os.getpid(), 9)"], 60),
            tool.Step("hangs", ["-c", hangs], 2, output="pid"),
            tool.Step("absent", ["-c", ""], 60, under=("no-such-program",)),
            tool.Step("reads", ["-c", reads], 60),
        ],
        "second": [tool.Step("works", ["-c", "print('worked')"], 60)],
    }
    monkeypatch.setattr(tool, "stages", lambda is_rehearsal: every)
    monkeypatch.setattr(tool, "GRACE_SECONDS", 0.1)
    assert tool.main(["--output", str(tmp_path)]) == 1
    absent = "not run: no-such-program is not on the PATH"
    assert outcomes(tmp_path / "first") == [
        "failed with status -9",
        "out of time",
        absent,
        "passed",
    ]
    assert "out of time" in (tmp_path / "first" / "so_far.json").read_text()
    assert not Path("/proc", (tmp_path / "first" / "pid").read_text().strip() or "none").exists()
    assert "worked" in (tmp_path / "second" / "log.txt").read_text()

    assert tool.main(["second", "--output", str(tmp_path / "alone")]) == 0
    assert [path.name for path in (tmp_path / "alone").iterdir()] == ["second"]
    with pytest.raises(SystemExit):
        tool.main(["second", "--output", str(tmp_path)])
    assert outcomes(tmp_path / "second") == ["passed"]


@pytest.mark.slow
@pytest.mark.needs("ultralytics", "every_kernel", "gcc")
def test_a_rehearsal_of_the_profile_and_of_ddp(tmp_path):
    processes.python(TOOL, "--rehearse", "--output", tmp_path, "profile", "ddp")
    assert (tmp_path / "ddp" / "log.txt").read_text().count("of 2 passed, over gloo") == 2
    first = json.loads((tmp_path / "profile" / "counts.json").read_text())["cases"][0]
    assert first["case"].startswith("ultralytics") and first["case"].endswith("mixed precision")
    assert first["tritonsafe"]["counted"] == {"launches": 21, "syncs": 1}
    assert first["stock"]["counted"] == {"launches": 147, "syncs": 2}

"""`tritonsafe drill`, on a plain loop."""

import functools
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import processes
from support.drilling import drill, names, rows, snapshot

pytestmark = pytest.mark.needs("sandbox")

LOOP = Path(__file__).parent / "programs" / "loop.py"


def test_the_class_id_of_the_9000th_sample(tmp_path):
    command = "-m", "tritonsafe", "drill", sys.executable, LOOP, "large", "class"
    done = processes.python(*command, cwd=tmp_path, check=False)
    assert done.returncode == 1 and "10,000 of 10,000 samples read (100%)" in done.stdout
    assert "training, highest class id: IndexError: Target 5 is out of bounds" in done.stdout
    assert "failed\n      [8999] train_8999.jpg\n" in done.stdout
    verdict, _, advice = done.stdout.splitlines()[-3:]
    assert verdict == "Verdict: failed" and "train_8999.jpg has the class id 5. Mend" in advice
    assert "The highest class id is 5, in [8999] train_8999.jpg" in done.stderr


def test_a_job_that_passes_and_its_batches(tmp_path):
    result = drill(tmp_path, LOOP, "rescued", "statistics", "workers", status=0)
    found = rows(result)
    assert (result["version"], result["verdict"], result["reasons"]) == (1, "passed", [])
    assert names(found["most crowded"]) == {f"train_{i}.jpg" for i in (43, 63, 83, 103)}
    assert (found["most crowded"]["objects"], found["all empty"]["objects"]) == (492, 0)
    for kind, rest in (("largest images", 11), ("smallest images", 12)):
        assert [x["index"] % 20 for x in found[kind]["samples"]] == [rest] * 4
    assert names(rows(result, "validation")["most crowded"]) == {"val_22.jpg", "val_23.jpg"}
    assert all(
        x["seconds"] and x["peak_bytes"] and x["outcome"] == "passed" for x in found.values()
    )
    assert {kind for kind, x in found.items() if x["rescued"]} <= {
        "most crowded",
        "highest class id",
    }
    assert found["most crowded"]["rescued"] == {"assign": 1}


@pytest.mark.parametrize(
    ("fault", "phase", "kind", "outcome", "error"),
    [
        ("worker_killed workers", "training", "all empty", "failed", "DataLoader worker (pid"),
        ("nan", "training", "all empty", "not finite", "the loss is not finite"),
        ("killed skipping", "training", "most crowded", "failed", "killed by signal 9"),
        ("caught", "training", "most crowded", "failed", "the job caught MemoryError"),
        ("gives_up", "training", "most crowded", "failed", "ValueError: too many"),
    ],
)
def test_each_kind_of_failure(tmp_path, fault, phase, kind, outcome, error):
    result = drill(tmp_path, LOOP, *fault.split(), status=1)
    if "skipping" in fault:
        assert rows(result)["largest images"]["outcome"] == "skipped"
    failed = [x for x in rows(result, phase).values() if x["error"]]
    assert kind in failed[0]["kinds"] and failed[0]["outcome"] == outcome
    assert error in failed[0]["error"] and error in result["reasons"][0]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([LOOP, "iterable"], "cannot be steered: its data set is iterable"),
        ([LOOP, "no_loader"], "batches that no DataLoader has given it"),
        (["--seconds=1", "--timeout=14", LOOP, "hang"], "no progress for 15 s"),
        ([sys.executable, "-c", "pass"], "no training step was seen"),
    ],
)
def test_no_pass_where_it_cannot_tell(tmp_path, words, reason):
    result = drill(tmp_path, *words, status=3)
    assert result["verdict"] == "inconclusive" and reason in "".join(result["reasons"])


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        *((x, None) for x in ("stops_at_a_short_batch", "cycles", "takes_first_batches", "zips")),
        ("validates_first", None),
        ("evaluates_on_its_training_loader", "training, last batch: ValueError"),
        ("sums_its_losses", "training, NaN boxes: the loss is not finite"),
        pytest.param("accumulates", "sparse gradients", marks=pytest.mark.needs("dynamo")),
    ],
)
def test_a_loops_habits(tmp_path, habit, reason):
    result = drill(tmp_path, LOOP.with_name("habits.py"), habit, status=1 if reason else 0)
    assert reason in result["reasons"][0] if reason else rows(result)["most crowded"]["seconds"]


def test_the_verdict_says_how_much_was_read(tmp_path):
    command = "-m", "tritonsafe", "drill", "--seconds", "0.5", LOOP, "large", "slow"
    done = processes.python(*command, cwd=tmp_path)
    assert "of 10,000 samples read (0%). --seconds reads" in done.stdout.partition("Verdict")[2]
    assert "tritonsafe: reading samples" in done.stderr


@pytest.mark.needs("dynamo")
def test_one_empty_rank(tmp_path):
    """Each epoch has a new loader, and only the first rank validates."""
    launch = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"
    result = drill(
        tmp_path, *launch, "--local_addr=127.0.0.1", LOOP, status=0, GLOO_SOCKET_IFNAME="lo"
    )
    full, empty = (rows(result, rank=rank)["one rank empty"] for rank in (0, 1))
    assert full["objects"] and (empty["objects"], empty["rescued"]) == (0, {"reduction": 1})
    assert rows(result, "validation")["most crowded"]["outcome"] == "passed"
    folders = (x / "cwd" for x in Path("/proc").glob("[0-9]*"))
    assert not any(os.path.exists(x) and os.path.realpath(x) == str(tmp_path) for x in folders)


def test_an_earlier_run_stays_as_it_was(tmp_path):
    processes.python(LOOP, "saving", "one_epoch", cwd=tmp_path)
    before = snapshot(tmp_path)
    assert len(before) == 7
    drill(tmp_path, LOOP, "saving", "class_in_validation", status=1)
    assert snapshot(tmp_path) == before


def test_a_job_ends_with_a_drill_that_is_killed(tmp_path):
    job = "import os, time; print(os.getpid(), flush=True); time.sleep(100)"
    command = [sys.executable, "-m", "tritonsafe", "drill", sys.executable, "-c", job]
    environment = processes.environment(TMPDIR=tmp_path)
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as running:
        assert int(running.stderr.readline())
        running.send_signal(signal.SIGKILL)
        assert running.communicate(timeout=60)[1] == b""  # the job held the pipe open


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a script"),
        (["--seconds", "nan", "x.py"], "expected a number of seconds above 0"),
        (["no-such-command"], "there is none at 'no-such-command'"),
        ([sys.executable, "-S", "-c", "open('made', 'w')"], "the job would run for real"),
    ],
)
def test_refusals(tmp_path, words, message):
    done = processes.python("-m", "tritonsafe", "drill", *words, cwd=tmp_path, check=False)
    assert done.returncode == 2 and message in done.stderr and not os.listdir(tmp_path)


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGTERM])
def test_nothing_stays_when_the_drill_is_told_to_end(tmp_path, ending):
    shared = f"/dev/shm/drilled-{os.getpid()}"
    job = f"touch {shared}; setsid sh -c 'echo $$; exec sleep 100' & sleep 100"
    command = [sys.executable, "-m", "tritonsafe", "drill", "sh", "-c", job]
    environment = processes.environment(TMPDIR=tmp_path)
    heed = functools.partial(signal.signal, ending, signal.SIG_DFL)  # the tests may be under nohup
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, env=environment, preexec_fn=heed
    ) as running:
        daemon = int(running.stderr.readline())
        assert os.listdir(tmp_path) and os.path.exists(shared)
        running.send_signal(ending)
        assert running.wait(60) == 130
    assert not any(map(os.path.exists, (shared, f"/proc/{daemon}"))) and not os.listdir(tmp_path)


def test_a_command_of_another_environment_gets_its_own_python(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    script = f"#!{tmp_path}/other/bin/python\nimport only_there"
    (processes.write(tmp_path, {"other/bin/launch": script}) / "other/bin/launch").chmod(0o755)
    done = processes.python(
        "-m", "tritonsafe", "drill", "other/bin/launch", cwd=tmp_path, check=False
    )
    assert done.returncode == 2 and "other/bin/python does not start tritonsafe" in done.stderr


def test_gradients_that_a_scaler_discards_and_statistics_that_are_ruined(tmp_path):
    result = drill(tmp_path, LOOP, "overflow", status=1)
    assert result["reasons"] == [
        "training, largest images: the weights are not finite after this step"
    ]
    assert rows(result)["all empty"]["outcome"] == "passed"

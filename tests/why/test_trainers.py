"""Each way of ending is told the right sample, in the real frameworks."""

import signal
from pathlib import Path

import pytest

from support.endings import endings

pytestmark = pytest.mark.needs("linux", "hydra")

PROGRAM = Path(__file__).parent / "programs" / "trainers.py"

FRAMEWORKS = "torchvision", "ultralytics", "lightning", "transformers"

#: Those that stall come first, since they can wait while the others run.
WAYS = "worker", "rank", "killed", "aborted", "hydra", "nan"


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=pytest.mark.needs(x)) for x in FRAMEWORKS]
)
def ending(request, tmp_path_factory):
    return endings(PROGRAM, tmp_path_factory.mktemp(request.param), request.param, *WAYS)


@pytest.mark.parametrize(
    ("how", "number"), [("killed", signal.SIGKILL), ("aborted", signal.SIGABRT)]
)
def test_a_death_with_no_word(ending, how, number):
    found = ending(how)
    assert found.status & 0x7F == number and found.run["state"] == "killed"
    assert "bad.png" in found.names() and len(found.names()) == 2
    assert found.culprit == "bad.png"


def test_an_error_under_hydra(ending):
    found = ending("hydra")
    assert found.status == 1 << 8 and "bad.png (" in found.log.partition("HYDRA_FULL_ERROR")[2]
    assert found.run["processes"][0]["error"] == "ValueError"
    assert "bad.png" in found.names() and len(found.names()) == 2


def test_a_worker_that_hangs(ending):
    found = ending("worker")
    assert (found.run["state"], found.culprit) == ("stalled", "bad.png")
    assert found.last_line.startswith("Worker 0 (pid") and "bad.png for" in found.last_line


def test_one_of_two_ranks_that_stalls(ending):
    found = ending("rank")
    (rank,) = found.run["suspects"]
    assert found.run["state"] == "stalled" and f"Rank {rank} is behind." in found.text
    assert "bad.png" in found.names(rank) and "bad.png" not in found.names(1 - rank)


def test_a_box_that_makes_the_loss_nan(ending):
    found = ending("nan")
    assert found.log.count("not finite at step") == 1
    assert "bad.png (30 objects): a box is not finite (row 3: " in found.log
    assert (found.culprit, found.run["cause"]["kind"]) == ("bad.png", "label")
    assert found.run["nan"]["is_cause"] and "a box is not finite" in found.last_line

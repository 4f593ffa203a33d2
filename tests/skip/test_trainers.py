"""A data set with five bad samples trains to the end, in the real frameworks."""

import json
from pathlib import Path

import pytest
import torch

from support import processes
from support.endings import endings

pytestmark = pytest.mark.needs("linux")

PROGRAM = Path(__file__).parent / "programs" / "trainers.py"

#: The samples that must be named. ultralytics drops three, for which the program has two others.
FAULTY = {"cut", "missing", "nan", "class", "huge"}
FAULTY_IN_ULTRALYTICS = {"missing", "calm_nan", "calm_class", "huge"}

FRAMEWORKS = "torchvision", "ultralytics", "lightning", "transformers", "detectron2", "mmdet"


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=pytest.mark.needs(x)) for x in FRAMEWORKS]
)
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def run(framework, tmp_path_factory):
    program = ["-m", "tritonsafe", "run", PROGRAM] if framework == "torchvision" else [PROGRAM]
    ways = "faulty", "ranks", "clean", "stock", "unset"
    first, *others = *program, framework, *ways
    return endings(first, tmp_path_factory.mktemp(framework), *others, TRITONSAFE_SKIP=10)


def weights(ending, rank=0):
    """The parameters, and the buffers."""
    assert ending.status == 0
    return torch.load(ending.folder / f"weights{rank}.pt")


def named(ending):
    """The stems of the samples that the reports name, which the logs and `why` must name too."""
    lines = [x for file in ending.folder.glob("report/skips-*") for x in file.read_text().splitlines()]  # fmt: skip
    batches = [x for line in lines for x in json.loads(line)["batches"]]
    found = {Path(x["name"]).name for batch in batches for x in batch["samples"]}
    logs = "".join(x.read_text() for x in ending.folder.glob("*log"))
    recorded = json.dumps([x["skips"] for x in ending.run["processes"]])
    assert all(f"/{x}" in logs and f"/{x}" in recorded for x in found)
    return {Path(x).stem for x in found}


def are_equal(first, second):
    return first.keys() == second.keys() and all(first[x].equal(second[x]) for x in first)


def test_it_trains_to_the_end_and_names_the_five(run, framework):
    parameters, buffers = weights(found := run("faulty"))
    assert all(x.isfinite().all() for x in [*parameters.values(), *buffers.values()])
    assert named(found) >= (FAULTY_IN_ULTRALYTICS if framework == "ultralytics" else FAULTY)
    steps = [x for x in found.run["processes"][0]["skips"]["last"] if x["op"] == "step"]
    assert len(steps) <= 6 and any(x["error"] for x in steps)  # and the others were taken
    assert "TRITONSAFE_SKIP left out" in found.log and found.run["state"] == "exited"
    assert ("so its metrics do too" in found.log) == (framework == "ultralytics")


def test_two_ranks_get_through_the_first_three(run, framework):
    (first, buffers), (second, _) = (weights(run("ranks"), rank) for rank in (0, 1))
    assert are_equal(first, second)
    assert all(x.isfinite().all() for x in [*first.values(), *buffers.values()])
    expected = {"missing", "calm_nan"} if framework == "ultralytics" else {"cut", "missing", "nan"}
    assert named(run("ranks")) >= expected
    counts = {x["skips"]["steps"] for x in run("ranks").run["processes"]}
    assert len(counts) == 1 and counts != {0}


def test_with_nothing_to_skip_the_weights_are_stocks(run):
    assert all(map(are_equal, weights(run("clean")), weights(run("stock"))))
    assert run("clean").run["step"] > 9 and not named(run("clean"))


def test_without_the_switch_it_dies_and_is_told_of_it(run):
    assert run("unset").status and "TRITONSAFE_SKIP=10" in run("unset").log.split("Traceback")[-1]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.needs(x)) for x in ("lightning", "transformers")]
)
def test_with_a_scaler(name):
    done = processes.python(PROGRAM.with_name("scaled.py"), name, TRITONSAFE_SKIP=1)
    assert done.stdout.count("as if it had not been there: True") == 6
    assert "left out 0 samples and skipped 6 steps" in done.stderr


@pytest.mark.needs("sandbox")
def test_the_drill_ignores_the_switch(tmp_path):
    source = """
        import torch

        class Numbers(torch.utils.data.Dataset):
            __len__ = lambda _: 4
            __getitem__ = lambda _, index: torch.tensor([1 / (index - 1)])

        weight = torch.nn.Parameter(torch.ones(1))
        optimiser = torch.optim.SGD([weight], 1)
        for batch in torch.utils.data.DataLoader(Numbers(), 2):
            (weight * batch).sum().backward()
            optimiser.step()
    """
    options = {"check": False, "TRITONSAFE_SKIP": 10}
    done = processes.script(tmp_path, source, "-m", "tritonsafe", "drill", **options)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stdout
    assert "TRITONSAFE_SKIP" not in done.stdout + done.stderr

"""The drill's verdict beside the real run's fate, in seeded jobs. `TEST_JOBS` draws more of them."""

import json
import os

import pytest

from drill.programs import accidents
from support import processes
from support.drilling import drill

pytestmark = pytest.mark.needs("sandbox")

SEEDS = range(int(os.environ.get("TEST_JOBS", len(accidents.ACCIDENTS))))

#: What the advice says, beside the odd sample's name.
ADVICE = {
    **dict.fromkeys(("class id", "class in validation"), "has the class id 3"),
    **dict.fromkeys(("no area", "NaN gradient"), "a box has no area"),
    **dict.fromkeys(("crowd", "huge image"), "runs out of memory"),
    "NaN box": "a box is not finite",
    "inverted": "a box is inverted",
    "NaN pixel": "holds NaN",
    "unreadable": "cannot be read",
    "one empty": "has no objects",
}


@pytest.fixture(scope="module")
def survivals():
    return json.loads(processes.python(accidents.__file__, "real", *SEEDS).stdout)


@pytest.mark.parametrize(
    "seed", [*SEEDS[::3], *(pytest.param(x, marks=pytest.mark.extra) for x in SEEDS if x % 3)]
)
def test_the_verdict_is_the_real_runs(tmp_path, survivals, seed):
    job = accidents.Job(seed)
    assert survivals[seed] == (job.accident in accidents.HARMLESS)
    result = drill(tmp_path, accidents.__file__, seed, status=0 if survivals[seed] else 1)
    assert "the job exited" not in "".join(result["reasons"])
    if job.accident in ADVICE:
        assert ADVICE[job.accident] in result["advice"], vars(job)
        assert f"[{job.odd}] {job.odd}.jpg" in result["advice"], vars(job)
    elif job.accident == "last batch":
        assert "last batch has 1 image. Pass drop_last=True" in result["advice"]
    elif job.accident == "run of empties":
        assert "has no objects" in result["advice"]

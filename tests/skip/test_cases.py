"""The rules of `TRITONSAFE_SKIP`, on small loaders and loops."""

import json
import re
from pathlib import Path

import pytest

from support import features, processes

pytestmark = pytest.mark.needs("linux")

PROGRAM = Path(__file__).parent / "programs" / "cases.py"
CASES = re.findall(r"^def case_(\w+)", PROGRAM.read_text(), re.MULTILINE)
if features.TORCH < (2, 6):
    CASES.remove("shards_skip_alike")
if features.TORCH < (2, 1):
    CASES.remove("a_graph_that_ran_out_of_memory_is_freed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    processes.python(
        "-m", "tritonsafe", "run", PROGRAM, *CASES, cwd=folder, timeout=300, TRITONSAFE_SKIP=3
    )
    return folder


@pytest.mark.parametrize("name", CASES)
def test_case(folder, name):
    log = "".join(x.read_text() for x in sorted((folder / name).glob("*.err")))
    assert (folder / name / "status").read_text() == "0" and "Traceback" not in log, log[-3000:]
    assert "is off, because" not in log
    for words in json.loads((folder / name / "wanted.json").read_text()):
        assert words in log


def test_why_lists_the_skips(folder):
    arguments = "-m", "tritonsafe", "why", folder / "the_report" / "report"
    text = processes.python(*arguments).stdout
    assert "TRITONSAFE_SKIP left out 2 samples and skipped 2 steps:\n" in text
    assert "  step 4, on [6] images/6.png, [7] images/7.png: KeyError\n" in text
    (process,) = json.loads(processes.python(*arguments, "--json").stdout)["run"]["processes"]
    assert [x["op"] for x in process["skips"]["last"]] == ["step", "step", "sample", "sample"]

"""A program that trains no detector has stock's output, files and exit status."""

import os
import re
from pathlib import Path

import pytest

from support import processes

pytestmark = pytest.mark.needs("linux", "dynamo")

PROGRAM = Path(__file__).parent / "programs" / "unrelated.py"

SEEDS = list(map(str, range(int(os.environ.get("TEST_EXAMPLES", 16)))))
CASES = re.findall(r"^def case_(\w+)", PROGRAM.read_text(), re.MULTILINE)
TRAINING = [f"training{seed}" for seed in SEEDS[: max(len(SEEDS) // 3, 6)]]
CASES += TRAINING

MODULES = {
    "helpers.py": """
        import torch
        import torch.distributed as dist

        def reduce_dict(losses, is_distributed=True):
            if not is_distributed:
                return losses
            names = sorted(losses)
            joined = torch.stack([losses[name] for name in names])
            dist.all_reduce(joined)
            return dict(zip(names, joined.tolist()))

        def previous_kernel(a, b):
            return a @ b.T

        def variances(a, b):
            return torch.diag(previous_kernel(a, b))
    """,
    "imported_late.py": "",
    "utils.py": """
        import warnings

        warnings.warn("this has moved", DeprecationWarning, stacklevel=2)
    """,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    modules = processes.write(tmp_path_factory.mktemp("modules"), MODULES)
    stock, ours = map(tmp_path_factory.mktemp, ("stock", "ours"))
    processes.python(PROGRAM, *SEEDS, *CASES, cwd=stock, PYTHONPATH=modules, TRITONSAFE_DISABLE=1)
    processes.python(PROGRAM, *SEEDS, *CASES, cwd=ours, PYTHONPATH=modules)
    return stock, ours


def left_in(folder):
    files = (x for x in folder.rglob("*") if x.is_file() and x.name != ".store")
    return {str(x.relative_to(folder)): x.read_text() for x in files}


@pytest.mark.parametrize("name", [*SEEDS, *CASES])
def test_it_is_left_as_stock_leaves_it(folders, name):
    stock, ours = (left_in(folder / name) for folder in folders)
    for file in [x for x in stock if x.endswith(".err")]:
        expected, found = (re.sub(r"(?m)^\[W\d+ .*\n", "", x.pop(file)) for x in (stock, ours))
        if "Traceback" in expected:  # only then may we add to it
            found = re.split(r"(?m)^tritonsafe\b", found)[0]
        assert found == expected
    assert ours == stock


def test_the_programs_are_not_all_alike(folders):
    """Most work, some fail on purpose, and none fails in another way."""
    found = {name: left_in(folders[0] / name) for name in SEEDS}
    assert 0.5 < sum(x["status"] == "0" for x in found.values()) / len(found) < 1
    errors = [x["rank0.err"] for x in found.values() if "Traceback" in x["rank0.err"]]
    assert all(re.search(r"(AssertionError|KeyError)\b[^\n]*\n*$", x) for x in errors), errors
    assert {left_in(folders[0] / name)["status"] for name in TRAINING} == {"0"}
    named = [left_in(folders[1] / name)["rank0.err"] for name in SEEDS]
    assert any("tritonsafe: this batch was" in x for x in named)  # so our hooks were running

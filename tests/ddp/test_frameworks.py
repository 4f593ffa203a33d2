"""A rank with no objects, in the real frameworks."""

import os
from pathlib import Path

import pytest

from support import processes

PROGRAMS = Path(__file__).parent / "programs"


def two_ranks(program="detr_ranks.py", **variables):
    def run(way, **more):
        done = processes.python(PROGRAMS / program, way, check=False, **variables, **more)
        return done, [x for x in done.stdout.splitlines() if x.startswith("weights")]

    has_failed = run("plain", TRITONSAFE_DISABLE=1)[0].returncode
    if not has_failed and "PYTHONPATH" in variables:
        pytest.skip("this checkout has been mended upstream")
    ours, weights = run("plain")
    assert len(weights) == 2 and weights[0] == weights[1], ours.stderr[-3000:]
    assert "[rank 1]: repaired reduc" in ours.stderr
    assert has_failed
    return ours, weights, run


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("name", ["RTDetr", pytest.param("DFine", marks=pytest.mark.extra)])
def test_an_empty_rank_in_transformers(name):
    ours, weights, run = two_ranks(TEST_MODEL=name)
    assert "did not use model.denoising_class_embed," in ours.stderr
    assert run("unused", TRITONSAFE_DISABLE=1)[1] == weights


@pytest.mark.needs("mmdet")
def test_an_empty_rank_in_mmdet():
    ours, weights, run = two_ranks("mmdet_ranks.py")
    assert "did not use roi_head.grid_head." in ours.stderr
    assert run("unused", TRITONSAFE_DISABLE=1)[1] == weights


@pytest.mark.needs("detr_checkouts")
@pytest.mark.parametrize("folder", os.environ.get("DETR_CHECKOUTS", "").split(os.pathsep))
def test_an_empty_rank_in_a_checkout(folder):
    if not list(Path(folder).glob("*/misc/dist_utils.py")):
        pytest.skip("it is not of RT-DETRv2's line")
    ours, weights, run = two_ranks(PYTHONPATH=folder)
    has_every_key = Path(folder, "src/zoo/dfine").is_dir()
    assert ("[rank 1]: repaired reduce_dict" in ours.stderr) != has_every_key
    assert (
        run("unused", TRITONSAFE_DISABLE="DistributedDataParallel._ddp_init_helper")[1] == weights
    )

import io
import os
import shutil
import subprocess
import tarfile

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged

STAND_IN = processes.TESTS / "plugins" / "maskrcnn_benchmark" / "stand_in"
BROKEN, MENDED = "b34e183", "eb0b1f1"


def stand_in(folder, commit):
    shutil.copytree(STAND_IN, folder, dirs_exist_ok=True)
    if commit == MENDED:
        path = next(folder.rglob("visual_genome.py"))
        path.write_text(path.read_text().replace("names = gt_classes = ", "names = "))
    return folder


def checkout(folder, commit):
    command = [
        "git",
        "-C",
        os.environ["RELAUG_CHECKOUT"],
        "archive",
        commit,
        "maskrcnn_benchmark/*.py",
    ]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(
    scope="module", params=[stand_in, pytest.param(checkout, marks=pytest.mark.needs("relaug"))]
)
def runs(request, tmp_path_factory):
    paths = {
        commit: request.param(tmp_path_factory.mktemp(commit), commit)
        for commit in (BROKEN, MENDED)
    }
    return {
        c: processes.stock_and_patched("maskrcnn_benchmark.relaug_statistics", PYTHONPATH=paths[c])
        for c in paths
    }


@pytest.mark.parametrize("case", ["graft", "no_graft", "all_pairs"])
def test_the_broken_commit_returns_what_the_fix_returns(runs, case):
    stock, patched, fixed = runs[BROKEN][0][case], runs[BROKEN][1][case], runs[MENDED][0][case]
    assert "invalid index to scalar variable" in stock.error or "'numpy'" in stock.error
    assert patched.error is None, patched.trace
    assert_same(patched.value, fixed.value)
    assert patched.random == fixed.random
    assert patched.value[2] is None or {len(row) for row in patched.value[2]} == {15}


def test_a_mended_version_is_untouched(runs):
    stock, patched = runs[MENDED]
    assert_unchanged(stock["graft"], patched["graft"])
    (patch,) = (patch for patch in patched["patches"] if "get_VG_statistics" in patch["target"])
    assert (patch["state"], patch["detail"]) == ("skipped", "it has been mended")


@pytest.mark.needs("dispatch_modes")
def test_a_gpu_with_no_kernel_has_trials_too(tmp_path):
    variables = {"PYTHONPATH": stand_in(tmp_path, BROKEN), "TEST_GPU": "no kernels"}
    stock, patched = processes.stock_and_patched(
        "maskrcnn_benchmark.relaug_statistics",
        "matching_as_known",
        TRITONSAFE_FAST="auto",
        **variables,
    )
    assert_unchanged(stock["matching_as_known"], patched["matching_as_known"])
    assert {(x["op"], x["device"]) for x in patched["trials"]} == {("match_boxes", "cuda:0")}
    assert "different" not in [trial["outcome"] for trial in patched["trials"]]


def test_matching_is_fused_where_the_code_is_known(runs, request):
    is_real = request.node.callspec.params["runs"] is checkout
    for case, is_fused in (("matching", is_real), ("matching_as_known", True)):
        stock, patched = (run[case] for run in runs[BROKEN])
        assert_unchanged(stock, patched)
        calls = patched.ran["RPNLossComputation.match_targets_to_anchors"]
        assert calls == len(patched.value) * is_fused


@pytest.mark.needs("relaug")
def test_each_mutant_gets_its_own_bits(tmp_path):
    path = checkout(tmp_path, BROKEN)
    outcome = processes.run_scenario("common.forks", "maskrcnn_benchmark", PYTHONPATH=path)[
        "maskrcnn_benchmark"
    ]
    assert outcome.error is None, outcome.trace
    assert outcome.value["copy, fast"] == 4 and outcome.value["declined"] >= 40

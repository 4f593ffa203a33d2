"""A rank whose batch skips a layer, in two and three real processes."""

import functools
import json
from pathlib import Path

import pytest
import torch

from support import features, processes

pytestmark = pytest.mark.needs("linux")

PROGRAM = Path(__file__).parent / "programs" / "ranks.py"

LOOPS = [
    *("plain", "first_step", "every_rank", "every_rank_zeroed", "accumulation", "no_sync"),
    *("clipping", "checkpoint", "collective", "bucket_view", "skipped_by_the_loss", "sync_norm"),
    *["scaler"] * (features.TORCH >= (2, 4)),
]
REPAIRED = [f"{loop}:{ranks}" for loop in LOOPS for ranks in (2, 3)]
#: find_unused_parameters=True refuses these, so they are compared with a loop that is the same sum.
BEYOND_TORCH = {
    "reentrant_checkpoint:2": "plain:2",
    "compiled:2": "plain:2",
    "two_passes:2": None,
    "two_passes:3": None,
}
WORKING = [
    *("plain_that_works:3", "two_passes_that_works:2", "two_passes_from_step_3_that_works:2"),
    *("retained_that_works:2", "late_graph:2"),
]
REFUSED = {
    "disconnected:2": "no rank has ever used orphan",
    "always_retained:2": "another backward pass may yet bring them",
    "two_passes_but_one_is_skipped:2": "another backward pass may yet bring them",
}


def outcomes(way, cases, **variables):
    return json.loads(processes.python(PROGRAM, way, *cases, **variables).stdout)


@functools.lru_cache(maxsize=None)
def ours():
    return outcomes("plain", [*REPAIRED, *BEYOND_TORCH, *WORKING, *REFUSED, "surprise:2"])


@functools.lru_cache(maxsize=None)
def unused():
    return outcomes("unused", REPAIRED, TRITONSAFE_DISABLE=1)


@functools.lru_cache(maxsize=None)
def stock():
    return outcomes("plain", ["plain:2", "disconnected:2", *WORKING], TRITONSAFE_DISABLE=1)


def weights(ranks):
    assert [x.get("error") for x in ranks] == [None] * len(ranks)
    assert all(x["weights"] == ranks[0]["weights"] for x in ranks)
    return torch.tensor(ranks[0]["weights"])


@pytest.mark.needs("dynamo")
@pytest.mark.parametrize("case", [*REPAIRED, *BEYOND_TORCH])
def test_the_weights_of_find_unused_parameters(case):
    found = weights(ours()[case])
    assert any(x["repairs"] for x in ours()[case])
    if case.startswith("no_sync") and features.TORCH == (2, 1):
        return  # there, find_unused_parameters=True itself leaves the ranks' weights different
    if same := BEYOND_TORCH.get(case, case):
        # Three ranks' sum is rounded by its place in a bucket, and the buckets differ.
        assert (found - weights(unused()[same])).abs().max() <= 1e-5 * case.endswith("3")


@pytest.mark.needs("dynamo")
def test_stock_fails_and_the_log_names_the_layer_and_the_batch():
    assert "Expected to have finished reduction" in stock()["plain:2"][1]["error"]
    calm, empty = ours()["plain:2"]
    assert "tritonsafe" not in calm["log"] and (calm["repairs"], empty["repairs"]) == (0, 2)
    assert "[rank 1]: repaired reduction at " in empty["log"] and "ranks.py:" in empty["log"]
    assert "did not use head," in empty["log"] and "2.jpg (0 boxes)" in empty["log"]


@pytest.mark.needs("dynamo")
@pytest.mark.parametrize("case", WORKING)
def test_a_run_that_works_keeps_its_bits(case):
    assert weights(ours()[case]).equal(weights(stock()[case]))
    assert [(x["repairs"], "tritonsafe" in x["log"]) for x in ours()[case][:2]] == [(0, False)] * 2


@pytest.mark.needs("dynamo")
@pytest.mark.parametrize("case", REFUSED)
def test_what_is_in_doubt_keeps_its_error_and_gets_a_note(case):
    last = ours()[case][-1]
    assert "Expected to have finished reduction" in last["error"] and last["repairs"] == 0
    assert REFUSED[case] in last["log"]
    if case in stock():
        assert last["error"] == stock()[case][-1]["error"]


@pytest.mark.needs("dynamo")
def test_a_pass_that_could_not_be_foreseen_stops_the_job_before_the_ranks_differ():
    assert all("a further backward pass has brought" in x["error"] for x in ours()["surprise:2"])


@pytest.mark.skipif(features.TORCH >= (2, 1), reason="this torch is repaired")
def test_an_old_torch_gets_a_note():
    found = outcomes("plain", ["plain:2", "plain_that_works:2"])
    assert "before torch 2.1" in found["plain:2"][1]["log"] and "error" in found["plain:2"][1]
    assert len(weights(found["plain_that_works:2"]))


FORK = """
    import torch
    import torch.distributed as dist

    def reduce_dict(losses, average=True):
        names = sorted(losses)
        joined = torch.stack([losses[name] for name in names])
        dist.all_reduce(joined)
        return dict(zip(names, (joined / (dist.get_world_size() if average else 1)).tolist()))
"""

LOGGING = """
    import datetime, os, sys, torch, helpers

    def run(rank):
        wait = datetime.timedelta(seconds=5 if os.environ.get("TRITONSAFE_DISABLE") else 60)
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/{sys.argv[1]}", wait, 3, rank)
        for names in (["a dn", "a dn", "a"], ["a dn"] * 3, ["a"] * 3, ["a x", "a y", ""]):
            own = {name: torch.tensor(3.0 * (rank + 1)) for name in names[rank].split()}
            os.write(1, f"{helpers.reduce_dict(own)}\\n".encode())

    torch.multiprocessing.start_processes(run, nprocs=3, start_method="fork")
"""


def test_losses_whose_keys_differ_between_ranks(tmp_path):
    processes.write(tmp_path, {"helpers.py": FORK, "train.py": LOGGING})
    expected = [
        {"a": 6.0, "dn": 3.0},
        {"a": 6.0, "dn": 6.0},
        {"a": 6.0},
        {"a": 3.0, "x": 1.0, "y": 2.0},
    ]
    done = processes.python("train.py", "ours", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert sorted(done.stdout.splitlines()) == sorted(map(str, expected * 3))
    assert "[rank 2]: repaired reduce_dict at " in done.stderr
    broken = processes.python(
        "train.py",
        "stock",
        cwd=tmp_path,
        check=False,
        GLOO_SOCKET_IFNAME="lo",
        TRITONSAFE_DISABLE=1,
    )
    assert broken.returncode and str(expected[-1]) not in broken.stdout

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
    *("compressed", "worker", "other_passes", "collated", *["scaler"] * (features.TORCH >= (2, 4))),
]
OF_THREE = "plain", "first_step", "every_rank", "accumulation", "sync_norm"
REPAIRED = [*(f"{loop}:2" for loop in LOOPS), *(f"{loop}:3" for loop in OF_THREE)]
#: find_unused_parameters=True refuses these, so they are compared with a loop that is the same sum.
BEYOND_TORCH = {"reentrant_checkpoint:2": "plain:2", "compiled:2": "plain:2"}
WORKING = [
    *("plain_that_works:3", "two_passes_that_works:2", "two_passes_from_step_3_that_works:2"),
    *("retained_that_works:2", "late_graph:2", "surprise:2", "own_function_that_works:2"),
]
REFUSED = {
    "has_objects:2": "nothing shows that this rank's batch had no objects",
    "disconnected:2": "nothing shows that this rank's batch had no objects",
    "disconnected_and_empty:2": "no rank has ever used orphan",
    "always_retained:2": "another backward pass may yet bring them",
    "two_passes:2": "another backward pass may yet bring them",
}
LATE = "own_zeros_that_works:2", "surprise_when_empty:2"


def outcomes(way, cases, **variables):
    return json.loads(processes.python(PROGRAM, way, *cases, **variables).stdout)


@functools.lru_cache(maxsize=None)
def ours():
    return outcomes("plain", [*REPAIRED, *BEYOND_TORCH, *WORKING, *REFUSED, *LATE])


@functools.lru_cache(maxsize=None)
def unused():
    return outcomes("unused", REPAIRED, TRITONSAFE_DISABLE=1)


@functools.lru_cache(maxsize=None)
def stock():
    return outcomes("plain", ["plain:2", "disconnected:2", *WORKING, LATE[0]], TRITONSAFE_DISABLE=1)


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
    error, _, note = last["error"].partition("\ntritonsafe: ")
    assert REFUSED[case] in note and "find_unused_parameters=True" in note
    if case in stock():
        assert error == stock()[case][-1]["error"]


@pytest.mark.needs("dynamo")
def test_a_second_pass_in_a_repaired_step_may_bring_zeros_and_nothing_else():
    zeros, gradient = LATE
    assert weights(ours()[zeros]).equal(weights(stock()[zeros]))
    assert "A second backward pass has now brought" in ours()[gradient][1]["error"]


@pytest.mark.skipif(features.TORCH >= (2, 1), reason="this torch is repaired")
def test_an_old_torch_gets_a_note():
    found = outcomes("plain", ["plain:2", "plain_that_works:2"])
    assert "needs torch 2.1" in found["plain:2"][1]["error"]
    assert len(weights(found["plain_that_works:2"]))


ONE_RANK = """
    import gc, sys, torch, torch.distributed as dist
    from tritonsafe._ddp import graphs

    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)

    def model_of(count):
        layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(count)))
        layers.forward = lambda x, boxes: torch.nn.Sequential.forward(layers, x).sum()
        return torch.nn.parallel.DistributedDataParallel(layers)

    def calls_in_a_step(model, boxes):
        for _ in range(3):
            calls = []
            sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
            model(torch.ones(2, 3, 4), boxes=boxes).backward()
            sys.setprofile(None)
        assert graphs.__file__ not in calls
        return sum("tritonsafe" in x for x in calls)

    for boxes in (None, torch.ones(5, 4)):
        for count in (2, 50):
            print(calls_in_a_step(model_of(count), boxes), end=" ")
            gc.collect()
        print(store.num_keys())
    graphs.leaves, model = None, model_of(2)
    for _ in range(2):
        model(torch.ones(2, 3, 4), boxes=torch.ones(0, 4)).backward()
"""


@pytest.mark.needs("dynamo")
def test_an_ordinary_step_does_nothing_for_each_parameter_and_a_fault_is_no_error(tmp_path):
    done = processes.script(tmp_path, ONE_RANK, GLOO_SOCKET_IFNAME="lo")
    no_boxes, boxes = (list(map(int, line.split())) for line in done.stdout.splitlines())
    assert 0 < no_boxes[0] == no_boxes[1] and 0 < boxes[0] == boxes[1]
    assert no_boxes[2] < boxes[2]  # only a detector writes to the store
    assert done.stderr.count("the repair for ranks with no objects is off") == 1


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

    def step(names, rank):
        targets = [{"boxes": torch.ones(3 * ("dn" in names), 4)}]
        losses = {name: torch.tensor(3.0 * (rank + 1)) for name in names.split()}
        os.write(1, f"{helpers.reduce_dict(losses)}\\n".encode())

    def run(rank):
        wait = datetime.timedelta(seconds=5 if os.environ.get("TRITONSAFE_DISABLE") else 60)
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/{sys.argv[1]}", wait, 3, rank)
        collectives, stock = [], torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda x: collectives.append(stock(x))
        for names in (["a dn", "a dn", "a"], ["a dn"] * 3, ["a"] * 3, ["a", "a dn x", "a"]):
            step(names[rank], rank)
        assert len(collectives) == 4

    torch.multiprocessing.start_processes(run, nprocs=3, start_method="fork")
"""


def test_losses_whose_keys_differ_between_ranks(tmp_path):
    processes.write(tmp_path, {"helpers.py": FORK, "train.py": LOGGING})
    expected = [
        {"a": 6.0, "dn": 3.0},
        {"a": 6.0, "dn": 6.0},
        {"a": 6.0},
        {"a": 6.0, "dn": 2.0, "x": 2.0},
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

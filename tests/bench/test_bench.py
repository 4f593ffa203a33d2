"""The suite's machinery. No test here asserts a speed."""

import json
from types import SimpleNamespace

import pytest
import torch

import tritonsafe
from support import features, processes, simulated_gpu
from tritonsafe._cli.main import main
from tritonsafe_bench import cases, cli, machine, table
from tritonsafe_bench.contest import OURS, TORCH_PATH, Case, Contender, Contest
from tritonsafe_bench.measure import measure

CPU = torch.device("cpu")
X = torch.arange(5)


def outcomes(*contenders):
    entry = measure(Case("op", "case", lambda: Contest(contenders, 80)), CPU, 0, 1e9)
    assert len(list(table.lines(entry))) == len(contenders) + 1
    return [(row["outcome"], "median_s" in row) for row in entry["contenders"]]


def test_a_peer_that_fails_is_a_result():
    assert outcomes(
        Contender(OURS, X.clone),
        Contender("crashes", lambda: X[9]),
        Contender("too large", lambda: torch.empty(2**60, dtype=torch.uint8)),
        Contender("not tried", lambda: pytest.fail("it was run"), needs_bytes=2**60),
        Contender("right", X.clone),
        Contender("rounds", lambda: X + 1),
    ) == [
        ("ok", True),
        ("crashed", False),
        *[("out of memory", False)] * 2,
        ("ok", True),
        ("inexact", True),
    ]


def test_our_result_is_not_timed_unless_it_is_checked_and_right():
    assert outcomes(Contender(OURS, X.neg), Contender("right", X.clone))[0] == ("wrong", False)
    assert outcomes(Contender(OURS, X.clone), Contender("crashes", lambda: X[9]))[0] == (
        "unchecked",
        False,
    )


def test_contenders_take_turns():
    order = []
    outcomes(
        *(
            Contender(name, X.clone, prepare=lambda name=name: order.append(name))
            for name in (OURS, "b")
        )
    )
    assert order == ["b", OURS, OURS, "b", "b", OURS, OURS, "b"]


def test_a_trial_that_begins_in_preparation_ends_before_anything_is_measured(monkeypatch):
    calls = []
    monkeypatch.setattr(
        tritonsafe, "status", lambda: {"trials": [{"outcome": "running"}] * (0 < len(calls) < 8)}
    )
    monkeypatch.setattr(machine, "peak_bytes", lambda *_: len(calls))
    ours = Contender(OURS, lambda: calls.append(None) or X, prepare=lambda: calls.append(None))
    contest = Contest([ours, Contender("peer", X.clone)])
    row = measure(Case("op", "case", lambda: contest), CPU, 0, 1e9)["contenders"][0]
    assert row["peak_bytes"] > 8


@pytest.fixture
def gpu(monkeypatch):
    """A simulated one, with no Triton. Once `is_lost`, waiting for it raises."""
    if not features.has("dispatch_modes"):
        pytest.skip("needs dispatch_modes")
    state = SimpleNamespace(device=simulated_gpu.DEVICE, is_lost=False, waits=0)

    def synchronize(device):
        state.waits += 1
        if state.is_lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with simulated_gpu.running(kernels=False), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "synchronize", synchronize)
        machine._larger_than_l2.cache_clear()
        yield state


def test_an_illegal_access_is_a_crash_of_whoever_made_it_and_ends_the_run(gpu, tmp_path, capsys):
    def faults():
        gpu.is_lost = True  # and nothing is raised until someone waits
        return X

    contest = Contest([Contender(OURS, X.clone), Contender("peer", faults)])
    chosen = [Case("op", "first", lambda: contest), Case("op", "second", pytest.fail)]
    results = {"cases": [], "copy_bytes_per_s": 1e9, "host_bytes_per_s": 1e8}
    cli._run(chosen, SimpleNamespace(device=gpu.device, quick=True, output=tmp_path), results)
    (entry,) = results["cases"]
    assert [(row["name"], row["outcome"]) for row in entry["contenders"]] == [("peer", "crashed")]
    assert not results["complete"] and "the bench stops here" in capsys.readouterr().out


def test_each_timed_call_on_a_gpu_follows_a_flush_of_l2(gpu):
    cache, seen = machine._larger_than_l2(gpu.device).fill_(1), []
    machine.seconds(lambda: (seen.append(int(cache.max())), cache.fill_(1)), gpu.device, calls=3)
    assert seen == [0, 0, 0] and len(cache) > 64


def test_bandwidth_is_timed_over_many_queued_copies(gpu, monkeypatch):
    waits = []
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args, **kwargs: waits.append(gpu.waits))
    machine._copy_rate(X, gpu.device)
    assert min(map(waits.count, waits)) == 20


@pytest.mark.parametrize(("reads_host", "bandwidth"), [(False, 1e9), (True, 1e7)])
def test_a_read_from_the_host_is_held_against_that_link(reads_host, bandwidth, gpu):
    contest = Contest(
        [Contender(OURS, X.clone), Contender("peer", X.clone)], 80, reads_host=reads_host
    )
    row = measure(Case("op", "case", lambda: contest), gpu.device, 0, 1e9, 1e7)["contenders"][0]
    assert row["bandwidth_share"] == 80 / row["median_s"] / bandwidth


@pytest.mark.parametrize(
    "op", ["match_boxes", "nonzero", "masked_select", "stack", "pack", "reshape"]
)
def test_on_a_gpu_the_torch_path_has_a_row(op, gpu):
    case = cases.chosen([op], gpu.device, quick=True)[0]
    rows = measure(case, gpu.device, 0, 1e9)["contenders"]
    assert [(row["name"], row["outcome"]) for row in (rows[0], rows[-1])] == [
        (OURS, "ok"),
        (TORCH_PATH, "ok"),
    ]


def test_what_says_most_about_a_job_runs_first_and_a_gpu_has_mixed_precision():
    on_a_gpu, on_a_cpu = (cases.chosen(None, x, quick=False) for x in (simulated_gpu.DEVICE, CPU))
    assert [*dict.fromkeys(case.op for case in on_a_gpu)][:3] == ["assigners", "training", "detr"]
    assert any(case.name.endswith("boxes, mixed precision") for case in on_a_gpu)
    assert not any("mixed" in case.name for case in on_a_cpu)


@pytest.mark.slow
def test_a_quick_run(tmp_path):
    done = processes.python("-m", "tritonsafe", "bench", "--quick", cwd=tmp_path)
    (folder,) = tmp_path.iterdir()
    results = json.loads((folder / "results.json").read_text())
    assert (results["version"], results["complete"], results["versions"]["torch"]) == (
        1,
        True,
        torch.__version__,
    )
    assert features.has("cuda") or "CPU paths only" in done.stdout
    rows = [row for entry in results["cases"] for row in entry["contenders"] if row["name"] == OURS]
    assert len(rows) == len(results["cases"]) > 8
    assert all(
        row["outcome"] == "ok" and 0 < row["p25_s"] <= row["median_s"] <= row["p75_s"]
        for row in rows
    )
    assert (folder / "match_boxes.png").exists() == features.has("matplotlib")


@pytest.mark.slow
def test_the_hooks_are_timed_beside_a_loop_that_has_none(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONSAFE_REPORT", str(tmp_path))
    monkeypatch.delenv("TRITONSAFE_DISABLE", raising=False)
    ours, stock = cases.chosen(["hooks"], CPU, quick=False)[1].build().contenders
    assert stock.run() == "True\n" and not list(tmp_path.glob("*.record"))
    assert ours.run() == "True\n" and len(list(tmp_path.glob("*.record"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("op", ["index", "index_put_", "gather", "small", "stack", "pack"])
def test_every_contender_of_the_cheap_ops_agrees(op, device):
    for case in cases.chosen([op], device, quick=False):
        assert {row["outcome"] for row in measure(case, device, 0, 1e9)["contenders"]} == {"ok"}, (
            case.name
        )


def test_an_interrupted_run_keeps_what_it_has_and_is_never_overwritten(
    tmp_path, monkeypatch, capsys
):
    def interrupt():
        raise KeyboardInterrupt

    works = Case(
        "op", "first", lambda: Contest([Contender(OURS, X.clone), Contender("peer", X.clone)])
    )
    monkeypatch.setattr(cli.cases, "chosen", lambda *_: [works, Case("op", "second", interrupt)])
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = ["bench", "--quick", "--output", str(tmp_path)]
    assert main(command) == 130
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["complete"], [entry["case"] for entry in results["cases"]]) == (
        False,
        ["first"],
    )
    with pytest.raises(SystemExit):
        main(command)
    assert "already holds results" in capsys.readouterr().err
    assert tritonsafe.status()["active"]


def test_the_interpreter_is_never_timed(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(SystemExit):
        main(["bench"])
    assert "the interpreter's time is not a kernel's speed" in capsys.readouterr().err

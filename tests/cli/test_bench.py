"""The suite's machinery. No test here asserts a speed."""

import json

import pytest
import torch

import tritonsafe
from support import features, processes
from tritonsafe._cli.main import main
from tritonsafe_bench import cases, cli, table
from tritonsafe_bench.contest import OURS, Case, Contender, Contest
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

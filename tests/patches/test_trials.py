"""Trials, on a small framework of our own and a made-up clock. tests/plugins has real ones."""

import json
import random
import time
from types import SimpleNamespace

import pytest
import torch

import tritonsafe
from support import free_memory
from support.compare import assert_same, text_of
from support.near import A, B, run
from tritonsafe._dispatch.implementations import Kernel
from tritonsafe._reporting import closing, deaths
from tritonsafe.plugin import Mismatch

BOTH = ["stock", "ours"]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture
def tried(kind, clock):
    """It has opted in. Stock takes 10 ms, and ours 2."""

    class Tried(kind):
        has_trials, seconds = True, 0.002

        def stock(self, a, b):
            clock.now += 0.01
            return super().stock(a, b)

        def ours(self, a, b):
            clock.now += self.seconds
            return super().ours(a, b)

    return Tried


@pytest.fixture
def function(framework):
    return framework()


def calls(kind, function, count=6, device="cpu"):
    return [run(kind(function), device=device) for _ in range(count)]


def trials():
    return tritonsafe.status()["trials"]


@pytest.mark.parametrize(("seconds", "kept"), [(0.002, "ours"), (0.0095, "stock"), (0.02, "stock")])
def test_ours_is_kept_only_if_it_is_clearly_quicker(tried, function, seconds, kept, capsys):
    tried.seconds = seconds
    assert calls(tried, function) == [BOTH] * 4 + [[kept]] * 2
    (trial,) = trials()
    assert (trial["outcome"], trial["device"], trial["calls"]) == (kept, "cpu", 2)
    assert trial["speed_up"] == pytest.approx(0.01 / seconds)
    assert (trial["stock_seconds"], trial["ours_seconds"]) == pytest.approx((0.01, seconds))
    assert capsys.readouterr().err == "" and tritonsafe.repairs() == []


def test_each_size_and_device_has_a_trial_of_its_own(tried, function, gpus):
    calls(tried, function)
    larger = tried(function)
    larger(A, torch.arange(5000))
    assert larger.real_calls() == BOTH
    assert run(tried(function), device="cuda") == BOTH
    assert [(x["device"], x["outcome"]) for x in trials()] == [
        *(("cpu", "ours"), ("cpu", "running"), ("cuda:0", "running"))
    ]


def test_another_known_version_of_the_code_has_a_trial_of_its_own(tried, framework):
    calls(tried, framework())
    assert run(tried(framework(("found", "close")))) == BOTH


def test_a_large_call_has_a_trial_on_a_gpu_but_not_on_a_cpu(tried, function, gpus):
    class Large(tried):
        def stock_bytes(self, a, b):
            return 2**27

    assert run(Large(function)) == ["ours"] and trials() == []
    assert run(Large(function), device="cuda") == BOTH


def test_a_call_that_compiles_is_neither_timed_nor_charged(tried, function, clock):
    class Compiling(tried):
        count = 0

        def ours(self, a, b):
            Compiling.count += len(a) == len(A)
            if len(a) == len(A) and Compiling.count in (1, 2):
                clock.now += 30
                Kernel.first_uses += 1
            return super().ours(a, b)

    assert calls(Compiling, function) == [BOTH] * 5 + [["ours"]]


def test_the_trials_of_a_run_cost_about_a_second(tried, function, clock):
    tried.seconds = 0.15
    sizes = [torch.arange(1000 * 2**power) for power in range(8)] * 5
    for b in sizes:
        tried(function)(A, b)
    assert 1 <= clock.now - 0.01 * len(sizes) < 1.5
    assert {trial["outcome"] for trial in trials()} == {"stock"}
    assert trials()[-1]["detail"] == "the time for trials had run out"


@pytest.fixture
def wrong(tried):
    class Wrong(tried):
        def ours(self, a, b):
            return super().ours(a, b) + (len(a) > 9)

    return Wrong


def test_a_difference_ends_our_code_on_that_device(wrong, function, configure, capsys, gpus):
    first, *later = calls(wrong, function, device="cuda")
    assert first.count("ours") == 1 and later == [["stock"]] * 5
    configure(fast="always")
    assert run(wrong(function), device="cuda") == ["stock"]
    assert run(wrong(function, room=10), device="cuda") == ["stock"]
    assert tritonsafe.repairs()[0]["detail"].endswith("ran the stock code in pieces")
    log = capsys.readouterr().err
    assert log.count("differed from the stock code") == 1 and "stock code runs while" not in log
    assert "off on cuda:0" in log and "40 of 40 values differ" in log and torch.__version__ in log
    assert [trial["outcome"] for trial in trials()] == ["different"]
    assert not wrong(function).has_fast_tier()


def test_a_difference_with_no_other_rescue_keeps_the_error(wrong, function):
    wrong.in_pieces = tritonsafe.plugin.Substitute.in_pieces
    run(wrong(function))
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        wrong(function, room=10)(A, B)
    assert "cannot be rescued: a trial gave another result" in text_of(caught.value)


def test_where_stock_differs_from_itself_it_is_kept_quietly(tried, function, capsys):
    class Arbitrary(tried):
        count = 0

        def stock(self, a, b):
            Arbitrary.count += len(a) > 9
            return super().stock(a, b) + (len(a) > 9) * Arbitrary.count

    assert_same(Arbitrary(function)(A, B), function(A, B) + 1)
    later = Arbitrary(function)
    later(A, B)
    assert later.real_calls() == ["stock"] and capsys.readouterr().err == ""
    assert [trial["outcome"] for trial in trials()] == ["stock"]
    assert run(Arbitrary(function, room=10)) == BOTH  # ours is still a rescue


@pytest.mark.parametrize(
    ("error", "tries", "warnings"),
    [(MemoryError(), 1, 0), (Mismatch("not these"), 12, 0), (KeyError("bug"), 1, 1)],
)
def test_whatever_ours_raises_in_a_trial_the_call_has_stocks_result(
    tried, function, error, tries, warnings, capsys
):
    class Failing(tried):
        def ours(self, a, b):
            found = super().ours(a, b)
            if len(a) > 9:
                raise error
            return found

    assert calls(Failing, function, 14) == [BOTH] * tries + [["stock"]] * (14 - tries)
    assert capsys.readouterr().err.count("\n") == warnings and tritonsafe.repairs() == []


def test_stock_running_out_of_memory_in_a_trial_is_a_rescue(tried, function):
    assert run(tried(function, room=10)) == BOTH
    assert "ran out of memory" in tritonsafe.repairs()[0]["detail"]


def test_a_cpu_with_room_for_stock_alone_has_no_trial(tried, function):
    with free_memory.only(40_000):
        assert run(tried(function)) == ["stock"] and tritonsafe.repairs() == []


def test_what_keeps_state_or_draws_never_runs_twice(tried, function, capsys):
    class Keeping(tried):
        def is_repeatable(self):
            return False

    class Drawing(tried):
        def stock(self, a, b):
            random.random()
            return super().stock(a, b)

    assert calls(Keeping, function) == [["stock"]] * 6
    assert capsys.readouterr().err.count("may not run this code twice") == 1
    random.seed(0)
    expected = [random.random() for _ in range(7)][-1]
    random.seed(0)
    assert calls(Drawing, function) == [["stock"]] * 6 and random.random() == expected


@pytest.mark.needs("torchscript")
@pytest.mark.filterwarnings("ignore")
def test_a_trace_has_no_trial(tried, function):
    run(substitute := tried(function))
    substitute.ran.clear()
    torch.jit.trace(lambda a, b: substitute(a, b), (A, B), check_trace=False)
    assert substitute.real_calls() == ["stock"]


@pytest.mark.parametrize(("setting", "way"), [("always", "ours"), ("never", "stock")])
def test_the_setting_chooses_with_no_trial(tried, function, configure, setting, way):
    configure(fast=setting)
    tried.seconds = 0.02 if way == "ours" else 0.002
    assert calls(tried, function) == [[way]] * 6 and trials() == []
    assert run(tried(function, room=10))[-1] == "ours"


@pytest.mark.parametrize("setting", ["auto", "always", "never"])
def test_nothing_overrides_a_guard_of_exactness(tried, function, configure, setting):
    class Inexact(tried):
        def is_exact(self, a, b):
            return False

    configure(fast=setting)
    assert calls(Inexact, function) == [["stock"]] * 6
    assert run(Inexact(function, room=10)) == BOTH
    assert trials() == []


def test_a_third_partys_substitute_has_no_trial_unless_it_asks(kind, function):
    assert calls(kind, function) == [["ours"]] * 6 and trials() == []


@pytest.mark.parametrize("setting", ["auto", "never"])
def test_a_need_beyond_what_is_free_is_not_tried_on_a_gpu(
    tried, function, configure, gpus, setting
):
    """Windows would spill and crawl, and unified memory would hang. The call needs 32,000 bytes."""
    configure(fast=setting)
    gpus.memory.usage(0).available = 20_000
    substitute = tried(function)
    substitute(A.cuda(), B.cuda())
    assert substitute.real_calls() == ["ours"]
    assert "more than is free" in tritonsafe.repairs()[0]["detail"]


def test_the_report_and_one_line_at_exit(tried, function, configure, tmp_path, capsys):
    configure(report=tmp_path / "reports")
    calls(tried, function, 4)
    (file,) = (tmp_path / "reports").iterdir()
    assert file.name.startswith("trials-") and json.loads(file.read_text())["outcome"] == "ours"
    calls(tried, function, 500)
    closing.close()
    line = json.loads(file.read_text())
    common = {"version": 1, "rank": None, "pid": line["pid"], "count": 0, "images": []}
    assert line == {**common, **trials()[0]}
    assert (line["calls"], line["size"]) == (500, "(40,) and (100,)")
    assert capsys.readouterr().err == (
        "tritonsafe: trials: near on cpu is 5.0x as fast as the stock code at 1 of 1 size tried, "
        "which saved about 4.0 s in 500 calls. TRITONSAFE_QUIET=1 hides this line.\n"
    )


def test_no_speed_up_is_told_after_a_crash(tried, function, capsys, monkeypatch):
    calls(tried, function)
    monkeypatch.setattr(deaths, "fatal_error", KeyError)
    closing.close()
    assert "trials" not in capsys.readouterr().err and trials()[0]["outcome"] == "ours"


@pytest.mark.parametrize("variables", [{"quiet": 1}, {"on_repair": "silent"}, {"rank": 1}])
def test_the_line_can_be_hidden(tried, function, configure, variables, capsys):
    configure(**variables)
    calls(tried, function)
    closing.close()
    assert capsys.readouterr().err == "" and trials()[0]["outcome"] == "ours"

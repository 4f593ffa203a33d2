"""Choosing an implementation, and surviving one that is faulty."""

import pytest
import torch

import tritonsafe
from support import matching
from support.compare import assert_same

X = torch.tensor([0, 1, 0, 2])
HITS = torch.tensor([[1], [3]])


def add(function, **options):
    tritonsafe.register("nonzero", function, **{"name": "mine", "backend": "torch", **options})


def state(name="mine"):
    return next(c for c in tritonsafe.status()["ops"]["nonzero"] if c["name"] == name)


def test_the_highest_priority_that_accepts_runs():
    add(torch.nonzero, name="low", priority=50)
    add(torch.nonzero, name="high", accepts=lambda x: x.dim() == 1)
    assert_same(tritonsafe.nonzero(X), HITS)
    tritonsafe.nonzero(X[None])
    assert (state("high")["calls"], state("low")["calls"]) == (1, 1)


def test_the_first_use_check_leaves_the_random_state_alone(backend, device):
    from tritonsafe._ops.table import OPS

    before = torch.get_rng_state()
    for op in OPS.values():
        for candidate in (other for other in op.others if other.backend == backend):
            for args in (args for args in op.samples(device) if not candidate.refuses(*args)):
                op.check(candidate, device, args)
                for stand_in in getattr(candidate, "check_inputs", lambda *_: ())(*args):
                    op.check(candidate, device, stand_in)
    assert torch.equal(torch.get_rng_state(), before)


def fails_to_compile(x):
    raise RuntimeError("at 3:4: def kernel(x):\n  ...\nPTX assembly aborted")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.nonzero(x) + 1, "it disagrees with torch"),
        (lambda x: torch.nonzero(x).int(), "dtype torch.int32 where torch.int64"),
        (fails_to_compile, "PTX assembly aborted"),
        (
            lambda x: torch.nonzero(x) if x.dim() > 1 else fails_to_compile(x),
            "PTX assembly aborted",
        ),
    ],
)
def test_a_faulty_one_is_disabled_with_one_warning(function, reason, capsys):
    add(function)
    for _ in range(2):
        assert_same(tritonsafe.nonzero(X), HITS)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "nonzero/mine is disabled on cpu" in warning and reason in warning
    assert reason in state()["problem"]


def test_one_that_accepts_no_sample_is_checked_on_its_first_input():
    add(lambda x: torch.nonzero(x) + 1, accepts=lambda x: len(x) == 4)
    assert_same(tritonsafe.nonzero(X), HITS)


def test_a_predicate_that_raises_is_a_fault_like_any_other():
    add(torch.nonzero, accepts=lambda x: 1 / 0)
    assert_same(tritonsafe.nonzero(X), HITS)
    assert "ZeroDivisionError" in state()["problem"]


def test_running_out_of_memory_tries_the_next_and_disables_nothing(capsys):
    add(lambda x: torch.empty(2**60, dtype=torch.uint8) if x is X else torch.nonzero(x))
    assert_same(tritonsafe.nonzero(X), HITS)
    assert state()["problem"] is None and capsys.readouterr().err == ""


def test_verify_catches_what_the_first_use_check_cannot(configure):
    add(lambda x: torch.nonzero(x) + (x is X))
    configure(verify=1)
    with pytest.raises(
        RuntimeError, match="nonzero/mine differs from the stock code: 2 of 2 values"
    ):
        tritonsafe.nonzero(X)


def test_verify_gives_way_where_the_stock_code_does_not_fit(configure, capsys):
    from tritonsafe.plugin import verify

    configure(verify=1)
    verify("big", X, lambda: pytest.fail("it was run"), host_bytes=2**60)
    verify("bigger", X, lambda: torch.empty(2**60, dtype=torch.uint8))
    assert capsys.readouterr().err.count("was not verified") == 2


def test_a_forced_backend_that_cannot_run_says_why(monkeypatch, configure):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(
        RuntimeError, match="nonzero cannot run on the triton backend: Triton needs a GPU"
    ):
        tritonsafe.nonzero(X, backend="triton")
    configure(backend="triton")
    with pytest.raises(RuntimeError, match="Triton needs a GPU"):
        tritonsafe.view(X, (2, 2))
    assert_same(tritonsafe.nonzero(X, backend="auto"), HITS)
    assert tritonsafe.collate([X]).data.shape == (
        1,
        4,
    )  # samples are on the CPU whatever the model is on


@pytest.mark.needs("triton")
def test_a_forced_kernel_names_the_input_that_it_refuses(device):
    boxes = matching.random_boxes(3, 50).to(device).double()
    with pytest.raises(RuntimeError, match=r"must be float32, got torch\.float64"):
        tritonsafe.match_boxes(boxes, boxes, rules="mmdet", backend="triton")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"op": "nms"}, ValueError, "op must be one of 'nonzero'"),
        ({"function": 3}, TypeError, "must be callable"),
        ({"name": "torch"}, ValueError, "name must be"),
        ({"priority": 0}, ValueError, "priority must be at least 1"),
    ],
)
def test_bad_registrations(arguments, error, message):
    with pytest.raises(error, match=message):
        tritonsafe.register(**{"op": "nonzero", "function": abs, "name": "mine", **arguments})


def test_an_op_that_is_not_public_takes_no_implementation():
    with pytest.raises(ValueError, match="dynamic_k"):
        tritonsafe.register("dynamic_k", print, name="mine")

"""The two tiers, on a small framework of our own. The real ones are in tests/plugins."""

import gc
import math
import weakref

import pytest
import torch

import tritonsafe
from support import processes
from support.compare import assert_same, text_of
from support.near import A, B, run
from tritonsafe._dispatch import host_memory
from tritonsafe._reporting import images
from tritonsafe.plugin import Mismatch, Substitute


def test_known_code_gets_ours_and_small_input_gets_stock(kind, framework, capsys):
    assert run(kind(framework())) == ["ours"]
    small = kind(framework())
    small(A[:1], B)
    assert small.ran == [("stock", 1)]
    assert capsys.readouterr().err == "" and tritonsafe.repairs() == []


@pytest.mark.parametrize(
    "change",
    [
        ("found", "close"),
        ("How many", "The number"),
        ("def near(a, b):", "def near(a: 'Tensor', b) -> int:  # a comment\n"),
        ("found =", "found: bool ="),
    ],
)
def test_what_cannot_change_a_result_is_still_known(kind, framework, change):
    assert run(kind(framework(change))) == ["ours"]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (("< LIMIT", "<= LIMIT"), "near"),
        ((".abs()", ".abs().clamp(max=50 if len(a) < 30 else 1)"), "distances"),  # past any probe
        (("LIMIT = 3", "LIMIT = 4"), "LIMIT"),
    ],
)
def test_other_code_runs_as_stock_with_one_warning(kind, framework, change, name, capsys):
    function = framework(change)
    assert run(kind(function)) == run(kind(function)) == ["stock"]
    assert capsys.readouterr().err.count(f"does not know this version of {name} (") == 1


def test_a_helper_that_is_swapped_later_is_noticed(kind, framework):
    function = framework()
    assert run(kind(function)) == ["ours"]
    function.__globals__["distances"] = lambda a, b: a[:, None] - b
    assert run(kind(function)) == ["stock"]


def test_a_tensor_with_arithmetic_of_its_own_gets_stock(kind, framework):
    class Labelled(torch.Tensor):
        def __repr__(self):
            return "labelled"

    class Odd(torch.Tensor):
        def __sub__(self, other):
            return super().__sub__(other) * 2

    for subclass, way in ((Labelled, "ours"), (Odd, "stock")):
        substitute = kind(framework())
        substitute(A.as_subclass(subclass), B)
        assert substitute.real_calls() == [way]


SAME, OWN_RULES = ("found.sum(1)", "found.long().sum(1)"), ("< LIMIT", "<= LIMIT")


@pytest.mark.parametrize(
    ("change", "ways", "done"),
    [(SAME, ["stock", "ours"], "own code"), (OWN_RULES, ["stock"], "stock code in pieces")],
)
def test_unknown_code_is_rescued_when_it_runs_out_of_memory(kind, framework, change, ways, done):
    substitute = kind(framework(change), room=10)
    gc.disable()
    try:
        assert run(substitute) == ways and substitute.partial() is None
    finally:
        gc.enable()
    (repair,) = tritonsafe.repairs()
    assert repair["op"] == "near" and "(40,) and (100,) ran out of memory" in repair["detail"]
    assert repair["detail"].endswith(done)


@pytest.mark.parametrize(
    ("changes", "ways"), [([], ["ours"]), ([SAME], ["ours"]), ([OWN_RULES], [])]
)
def test_on_a_cpu_the_estimate_decides(kind, framework, changes, ways, monkeypatch):
    monkeypatch.setattr(host_memory, "is_free", lambda size: size < 10_000)
    assert run(kind(framework(*changes))) == ways
    assert "which is more than is free" in tritonsafe.repairs()[0]["detail"]


@pytest.mark.parametrize(("free", "repairs"), [(32_001, 0), (31_999, 1)])
def test_a_call_that_would_not_have_fitted_is_a_rescue(kind, framework, monkeypatch, free, repairs):
    monkeypatch.setattr(host_memory, "_MODEST", 0)  # no earlier reading will do
    monkeypatch.setattr(host_memory, "free_bytes", lambda: free)
    assert run(kind(framework())) == ["ours"]
    assert [repair["kind"] for repair in tritonsafe.repairs()] == ["rescue"] * repairs


@pytest.mark.parametrize(
    ("changes", "ways"), [([], ["ours"]), ([SAME], ["ours"]), ([OWN_RULES], [])]
)
def test_on_a_gpu_too(kind, framework, changes, ways, gpus, monkeypatch):
    """Stock is not tried on the whole, since Windows would spill into the host's memory."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 2**36))
    assert run(kind(framework(*changes)), device="cuda") == ways
    assert "which is more than is free" in tritonsafe.repairs()[0]["detail"]


def test_on_a_gpu_stock_is_still_tried_if_nothing_can_rescue_it(kind, framework, gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 2**36))
    fork = kind(framework(("found.sum(1)", "found.sum(1).cumsum(0)")))
    assert run(fork, device="cuda") == ["stock"] and tritonsafe.repairs() == []


def test_what_has_no_right_answer_keeps_its_error(kind, framework, configure):
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        kind(framework(("found.sum(1)", "found.sum(1).cumsum(0)")), room=10)(A, B)
    assert "cannot be rescued: the installed code follows rules" in text_of(caught.value)
    configure(on_repair="raise")
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        kind(framework(SAME), room=10)(A, B)
    assert "TRITONSAFE_ON_REPAIR=raise stopped" in text_of(caught.value)


def test_ours_raising_gives_way_to_stock_with_one_warning(kind, framework, capsys):
    class Faulty(kind):
        def ours(self, a, b):
            return super().ours(a, b) if len(a) < 9 else a.no_such_method()

    with pytest.raises(RuntimeError):  # the input is at fault, so nothing is switched off
        Faulty(framework())(A, B.view(4, 25).repeat(2, 1)[..., None].expand(-1, -1, 2))
    assert capsys.readouterr().err == ""
    function = framework()
    assert [run(Faulty(function)) for _ in range(2)] == [["stock"]] * 2
    assert capsys.readouterr().err.count("AttributeError") == 1


def test_ours_running_out_of_memory_tries_the_next_way(kind, framework, monkeypatch, capsys):
    class Greedy(kind):
        def ours(self, a, b):
            if len(a) > 9:
                raise MemoryError
            return super().ours(a, b)

        def box_count(self, a, b):
            return len(a)

    assert run(Greedy(framework())) == ["stock"]
    assert capsys.readouterr().err == "" and tritonsafe.repairs() == []
    assert run(Greedy(framework(), room=10)) == ["stock"]
    assert tritonsafe.repairs()[0]["detail"].endswith("ran the stock code in pieces")

    monkeypatch.setattr(images.log, "image_finders", [lambda boxes: [("crowd.jpg", boxes)]])
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        Greedy(framework(), room=4)(A, B)
    assert "cannot be rescued" in text_of(caught.value) and "crowd.jpg" in text_of(caught.value)


def test_what_a_failed_way_held_is_freed_before_the_next_runs(kind, framework):
    class Needy(kind):
        def ours(self, a, b):
            self.was_freed = self.partial() is None
            return super().ours(a, b)

    substitute = Needy(framework(SAME), room=10)
    assert run(substitute) == ["stock", "ours"] and substitute.was_freed


def test_probes_that_run_out_of_memory_cost_the_call_nothing(kind, framework, capsys):
    class Cramped(kind):
        is_full = True

        def probes(self):
            if self.is_full:
                raise RuntimeError("CUDA out of memory")
            return super().probes()

    function = framework()
    assert run(Cramped(function)) == ["stock"]
    Cramped.is_full = False
    assert run(Cramped(function)) == ["ours"] and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "message",
    [
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":830',
        "Invalid buffer size: 14.70 GB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "std::bad_alloc",
    ],
)
def test_each_wording_of_out_of_memory_is_rescued(kind, framework, message):
    class Worded(kind):
        def stock(self, a, b):
            if len(a) > 9:
                raise RuntimeError(message)
            return super().stock(a, b)

    assert run(Worded(framework(SAME))) == ["ours"]
    assert "ran out of memory" in tritonsafe.repairs()[0]["detail"]


def test_settings_that_keep_changing_are_not_probed_each_time(kind, framework):
    class Annealed(kind):
        alpha = probed = 0

        def settings(self):
            return self.alpha

        def probes(self):
            Annealed.probed += 1
            return super().probes()

    function, ways = framework(), []
    for Annealed.alpha in range(600):
        ways += run(Annealed(function))
    assert Annealed.probed == 4 and ways == ["ours"] * 4 + ["stock"] * 596
    assert run(Annealed(function, room=10))[-1] == "ours"  # a rescue does not wait
    Annealed.alpha = -1
    assert [run(Annealed(function)) for _ in range(300)][-1] == ["ours"]


@pytest.mark.parametrize("is_after_a_call", [False, True])
@pytest.mark.parametrize("change", [{"__defaults__": (1,)}, {"__kwdefaults__": {"most": 50}}])
def test_a_helpers_defaults_are_part_of_its_code(kind, framework, change, is_after_a_call):
    """The probes are too small to show either change."""
    function = framework()
    if is_after_a_call:
        assert run(kind(function)) == ["ours"]
    for name, value in change.items():
        setattr(function.__globals__["distances"], name, value)
    assert run(kind(function)) == ["stock"]


def test_a_mismatch_leaves_only_that_call_to_stock(kind, framework):
    class Choosy(kind):
        def ours(self, a, b):
            if a.is_floating_point():
                raise Mismatch("it takes integers")
            return super().ours(a, b)

    substitute = Choosy(framework())
    substitute(A + 0.5, B)
    assert run(substitute) == ["stock", "ours"]


def test_verify_sees_what_the_probes_do_not(kind, framework, configure):
    class Wrong(kind):
        def ours(self, a, b):
            return super().ours(a, b) + (len(a) > 9)

    configure(verify=1)
    assert run(kind(framework())) == ["ours", "stock"]
    with pytest.raises(RuntimeError, match="near differs from the stock code"):
        Wrong(framework())(A, B)


def test_probes_and_verify_leave_the_random_numbers_alone(kind, framework, configure):
    class Drawing(kind):
        def stock(self, a, b):
            return super().stock(a, b) + torch.rand(())

        def ours(self, a, b):
            return super().ours(a, b) + torch.rand(())

    configure(verify=1)
    substitute, outcomes = Drawing(framework()), []
    for call in (substitute.stock, substitute):
        torch.manual_seed(0)
        outcomes.append((call(A, B), torch.rand(())))
    assert_same(*outcomes)
    assert "ours" in substitute.real_calls()


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 3072),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "groups/job/step/memory.max": "max",
                "groups/job/memory.max": "900",
                "groups/job/memory.current": "800",
                "groups/job/memory.stat": "anon 7\ninactive_file 50\nactive_file 5\n",
            },
            155,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/1\n",
                "groups/memory/memory.limit_in_bytes": "900",
                "groups/memory/memory.usage_in_bytes": "800",
                "groups/memory/memory.stat": "total_inactive_file 50\n",
            },
            150,
        ),
    ],
)
def test_free_memory_counts_file_caches_and_limits_on_the_job(files, free, tmp_path, monkeypatch):
    meminfo = "MemFree: 1 kB\nMemAvailable:   2 kB\nSwapFree: 1 kB\n"
    processes.write(tmp_path, {"proc/meminfo": meminfo, **files})
    monkeypatch.setattr(host_memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path / "groups")
    assert host_memory.free_bytes() == free


@pytest.mark.parametrize("differs_there", [False, True])
def test_probes_that_can_be_are_run_on_the_gpu_too(kind, framework, capsys, differs_there, gpus):
    class OnAnyDevice(kind):
        probe_device = "cpu"

        def probes(self):
            return ([x.to(self.probe_device) for x in args] for args in super().probes())

        def ours(self, a, b):
            return super().ours(a, b) + (differs_there and a.is_cuda and len(a) < len(A))

    assert run(OnAnyDevice(framework()), device="cuda") == ["stock" if differs_there else "ours"]
    assert ("the probes fail on cuda:0" in capsys.readouterr().err) == differs_there
    assert run(OnAnyDevice(framework(), room=20), device="cuda")[-1] == "ours"


def test_ours_can_ask_whether_it_stands_for_known_code(kind, framework):
    assert kind(framework()).is_known() and not kind(framework(SAME)).is_known()


class Total(Substitute):
    """A sum, whose pieces round differently."""

    op, tolerance = "total", 1e-5

    def __init__(self, function, room=math.inf):
        self.function, self.room = function, room

    def code(self):
        return {}

    def stock(self, x):
        if len(x) > self.room:
            raise RuntimeError("CUDA out of memory")
        return self.function(x)

    def ours(self, x):
        raise Mismatch("there is none")

    def in_pieces(self, stock, scratch, x):
        return sum(stock(some) for some in x.split(7))

    def stock_bytes(self, x):
        return 4 * len(x)

    def probes(self):
        yield (torch.linspace(0.1, 3, 50, requires_grad=True),)


def _squares(x):
    return (x[None] @ x[:, None]).sum()


X = torch.linspace(0, 1, 999)


def test_what_rounds_differently_runs_as_stock_in_silence_while_it_fits(capsys):
    assert_same(Total(_squares)(X), _squares(X))
    assert capsys.readouterr().err == "" and tritonsafe.repairs() == []


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_what_rounds_differently_is_a_rescue_in_any_mode(mode):
    with mode():
        found = Total(_squares, room=100)(X)
    assert found.item() == pytest.approx(_squares(X).item(), rel=0.05)
    assert tritonsafe.repairs()[0]["detail"].endswith("ran the stock code in pieces")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: _squares(x) + 1e-2,
        lambda x: _squares(x) + (x.mean() - x.mean().detach()),  # only its gradient differs
        lambda x: _squares(x) + torch.rand(()) * 0,
        lambda x: _squares(x) * math.nan,
    ],
)
def test_a_tolerance_does_not_let_other_results_or_gradients_pass(function):
    with pytest.raises(RuntimeError, match="out of memory") as caught, torch.inference_mode():
        Total(function, room=100)(X)
    assert "follows rules of its own" in text_of(caught.value)


def test_pieces_start_with_the_substitutes_own_scratch_and_then_take_less(kind, framework):
    given = []

    class Lean(kind):
        scratch = 32_000

        def in_pieces(self, stock, scratch, a, b):
            given.append(scratch)
            return torch.cat([stock(some, b) for some in a.split(scratch // (8 * len(b)))])

    run(Lean(framework(OWN_RULES), room=10))
    assert given == [8 * 4 * 6 // 4, 32_000, 8_000]  # the probe's is a quarter of its need


def test_a_call_that_ours_declines_in_a_trial_keeps_no_tensor_alive(kind, framework):
    class Declining(kind):
        has_trials = True

        def ours(self, a, b):
            if len(a) == len(A):
                raise Mismatch("not this one")
            return super().ours(a, b)

    gc.disable()
    try:
        alive = weakref.ref(a := A.clone())
        Declining(framework())(a, B)
        del a
        assert alive() is None and tritonsafe.status()["trials"]
    finally:
        gc.enable()

"""The host's signals, threads and global state are left as they would be without us."""

import ast
import contextlib
import ctypes
import functools
import gc
import itertools
import random
import signal
import sys
import threading
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import tritonsafe
from support import processes
from support.compare import assert_same
from support.near import A, B, run
from tritonsafe._code import discovery, fingerprint

SAME = "found.sum(1)", "found.long().sum(1)"


def _times_out(*_):
    raise TimeoutError("the step took too long")


def _forgets_its_arguments(number, frame):
    del number, frame
    raise RuntimeError("the watchdog says that the host is out of memory")


def _uninstalls_itself(error, number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise error


HANDLERS = {
    TimeoutError: _times_out,
    RuntimeError: _forgets_its_arguments,
    ValueError: functools.partial(_uninstalls_itself, ValueError("stop")),
}


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGALRM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, before)


def interrupted_at(place, call):
    """Raises the signal on the first entry to that function. Without one, lists the functions."""
    seen = {}

    def trace(frame, event, _):
        name = (
            frame.f_globals.get("__name__", ""),
            frame.f_code.co_name,
            frame.f_code.co_firstlineno,
        )
        if name[0].startswith(("tritonsafe", "support.near", "pathlib")) and name not in seen:
            seen[name] = None
            if name == place:
                signal.raise_signal(signal.SIGALRM)

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return list(seen)


@pytest.mark.needs("linux")
@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
@pytest.mark.parametrize("situation", ["first call", "trial", "rescue"])
def test_a_signal_at_any_point_reaches_the_caller(kind, framework, error, situation, capsys):
    """An interrupted generator or `__exit__` cannot tidy up in any program, so those are left out."""

    def prepare():
        own = type("Own", (kind,), {"has_trials": situation == "trial"})
        if situation == "rescue":
            return own(framework(SAME), room=10)
        return own(framework())

    tritonsafe.status()
    places = interrupted_at(None, functools.partial(prepare(), A, B))
    reached = 0
    for place in (x for x in places if x[1] not in ("__exit__", "<genexpr>")):
        substitute = prepare()
        with handling(HANDLERS[error]), contextlib.suppress(error):
            assert place not in interrupted_at(place, functools.partial(substitute, A, B)), place
            continue
        reached += 1
        substitute.ran.clear()
        assert "ours" in run(substitute), place
    assert reached > 30 and "raised" not in capsys.readouterr().err


@pytest.mark.needs("linux")
@pytest.mark.parametrize("error", HANDLERS)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_signal_does_not_disable_an_implementation(error, is_wrapped):
    def interrupted(x):
        try:
            if len(x) == 777:
                signal.raise_signal(signal.SIGALRM)
        except Exception:
            if is_wrapped:  # as Triton's compiler does
                raise SyntaxError("at line 1") from None
            raise
        return x.nonzero()

    tritonsafe.register("nonzero", interrupted, name="mine", backend="torch")
    with handling(HANDLERS[error]), pytest.raises(error):
        tritonsafe.nonzero(torch.ones(777))
    assert tritonsafe.status()["ops"]["nonzero"][0]["problem"] is None


@pytest.mark.needs("linux")
def test_a_fault_while_an_older_timeout_is_handled_is_still_a_fault(kind, framework):
    class Faulty(kind):
        def ours(self, a, b):
            return super().ours(a, b) if len(a) < 9 else a.no_such_method()

    with handling(_times_out):
        try:
            signal.raise_signal(signal.SIGALRM)
        except TimeoutError:
            ways = run(Faulty(framework()))
    assert ways == ["stock"]


def test_an_exception_from_another_thread_reaches_the_caller(kind, framework):
    class Expired(Exception):
        pass

    class Slow(kind):
        def ours(self, a, b):
            if len(a) > 9:
                thread = ctypes.c_ulong(threading.get_ident())
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Expired))
                for _ in itertools.count():
                    pass
            return super().ours(a, b)

    with pytest.raises(Expired):
        Slow(framework())(A, B)


PLUGIN = """
    from tritonsafe import *

    def busy():
        __import__("__main__").while_patched()

    plugin = Plugin("one", [
        Replace("net:replaced", "why", lambda stock: busy() or "ours"),
        Intercept("net:intercepted", "why", {"str()": lambda value: busy() or "ours"}),
        Fuse("net:fused", "why", "str", "repr", lambda *_: busy() or "ours"),
    ])
"""
NET = """
    def replaced(): return "stock"
    def intercepted(): return str()
    def fused():
        text = str(1)
        return repr(text)
"""
PROGRAM = """
    import os, signal, time, torch, net

    def time_out(number, frame):
        raise TimeoutError

    def alarm():
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(60)

    def kill_a_worker():
        os.kill(loader._workers[0].pid, signal.SIGKILL)
        time.sleep(60)

    def run_out_of_memory():
        torch.empty(2**58)

    signal.signal(signal.SIGALRM, time_out)
    for function in (net.replaced, net.intercepted, net.fused):
        loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
        next(loader)
        for while_patched in (alarm, kill_a_worker, run_out_of_memory, list):
            try:
                print(function() == "ours", end=" ")
            except Exception as error:
                print(type(error).__name__, end=" ")
        loader._shutdown_workers()
        print()
"""


@pytest.mark.needs("linux")
def test_every_kind_of_patch_has_the_same_rules(tmp_path):
    processes.install_plugin(tmp_path, "one", PLUGIN)
    processes.write(tmp_path, {"net.py": NET})
    done = processes.script(tmp_path, PROGRAM, TRITONSAFE_QUIET=1)
    assert done.stdout.splitlines() == ["TimeoutError RuntimeError False True "] * 3
    assert "tritonsafe" not in done.stderr


def test_no_broad_handler_swallows_an_interruption():
    """The commands and the worker run no training. `last_words` speaks when the program has ended."""
    broad, swallowing = {"Exception", "BaseException", "OSError", "RuntimeError"}, []
    folders = (processes.ROOT / name for name in ("tritonsafe", "kernels", "plugins"))
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        is_command = {"_cli", "_scan", "_drill"} & set(path.parts)
        if is_command or path.stem in ("last_words", "scripts", "compile_worker"):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_suppress = getattr(getattr(node, "func", None), "attr", "") == "suppress"
            kinds = node if is_suppress else isinstance(node, ast.ExceptHandler) and node.type
            if kinds and broad & {getattr(x, "id", "") for x in ast.walk(kinds)}:
                may_raise = any(isinstance(x, ast.Raise) for x in ast.walk(node))
                if not (may_raise or "reraise_interruption" in ast.dump(node)):
                    swallowing.append(f"{path.name}:{node.lineno}")
    assert swallowing == []


def seed():
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(0)


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


@pytest.mark.parametrize("situation", ["fast", "trial", "rescue", "verify"])
def test_another_threads_draws_are_not_repeated(kind, framework, configure, situation, capsys):
    drawn, asked, answered = [], threading.Semaphore(0), threading.Semaphore(0)

    def loader():
        while asked.acquire() and drawn[-1:] != [None]:
            drawn.append(draw())
            answered.release()

    class Interleaved(kind):
        has_trials = situation == "trial"

        def stock(self, a, b):
            asked.release(), answered.acquire()
            return super().stock(a, b)

    configure(verify=int(situation == "verify"))
    seed()
    (thread := threading.Thread(target=loader, daemon=True)).start()
    changes, room = ([SAME], 10) if situation == "rescue" else ([], 99)
    ways = run(Interleaved(framework(*changes), room))
    drawn.append(None), asked.release(), thread.join()
    found = [*drawn[:-1], draw()]
    seed()
    assert found == [draw() for _ in found] and len(found) > 1
    assert "ours" in ways and "rules of its own" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "source",
    [
        lambda: random.uniform(0, 1),
        lambda: np.random.rand(),
        lambda: torch.rand(()),
        lambda: torch.empty(()).normal_(),
        lambda: torch.nn.functional.dropout(torch.ones(30)).sum(),
    ],
)
def test_the_probes_own_draws_are_taken_back_beside_an_idle_thread(kind, framework, source):
    class Drawing(kind):
        def stock(self, a, b):
            return super().stock(a, b) + source()

        def ours(self, a, b):
            return super().ours(a, b) + source()

    substitute, outcomes, done = Drawing(framework()), [], threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    for call in (substitute.stock, substitute):
        seed()
        outcomes.append((call(A, B), draw()))
    done.set()
    assert_same(*outcomes)
    assert substitute.real_calls() == ["stock", "ours"] and sys.getprofile() is None


def test_nothing_is_probed_while_a_profiler_hides_which_thread_draws(kind, framework, configure):
    configure(fast="auto")
    substitute, done = kind(framework()), threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    sys.setprofile(lambda *_: None)
    try:
        with mock.patch.object(substitute, "probes", side_effect=AssertionError) as probes:
            assert run(substitute) == ["stock"] and not probes.called
    finally:
        sys.setprofile(None)
        done.set()
    assert run(substitute)[-1] == "ours"


def test_a_local_function_does_not_keep_what_it_closes_over():
    model = torch.nn.Linear(2, 2)
    alive = weakref.ref(model)
    roots = (lambda own: {"iou": lambda a, default=own: own(a), "calculator": own})(model)
    assert len(fingerprint.survey(roots, {}, "a test").unknown) == 2
    del model, roots
    assert alive() is None


def test_threads_that_make_their_first_call_together_leave_the_filters_alone(kind, framework):
    before, interval, ways = list(warnings.filters), sys.getswitchinterval(), []
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(10):
            function, start = (
                framework(("LIMIT = 3", "LIMIT = 3\n" + "x = [1] * 2\n" * 300)),
                threading.Barrier(4),
            )

            def work(function=function, start=start):
                start.wait()
                ways.extend(run(kind(function)))
                discovery.entries("tritonsafe.plugins")

            threads = [threading.Thread(target=work) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before and ways == ["ours"] * 40


def test_a_collection_may_start_another_parse_while_source_is_read(kind, framework):
    """As when a finalizer lets another thread run. Python 3.11 has one depth count for both."""
    function = framework(("LIMIT = 3", "LIMIT = 3\n" + "x = [1] * 2\n" * 1000))
    thresholds = gc.get_threshold()
    gc.set_threshold(700)  # Python's own
    gc.callbacks.append(lambda *_: ast.parse("x"))
    try:
        assert run(kind(function)) == ["ours"] and gc.isenabled()
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)


def test_reading_source_shows_no_warning_again_and_hides_none(kind, framework):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        function = framework(("LIMIT = 3", "LIMIT = 3\nPATTERN = '\\d'"))
        for _ in range(2):
            warnings.warn("once for this line", stacklevel=1)
            assert run(kind(function)) == ["ours"]
    assert len(shown) == 2 and str(shown[1].message) == "once for this line"

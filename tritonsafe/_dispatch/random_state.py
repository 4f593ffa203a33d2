"""Running code a second time without disturbing the run's random numbers.

All threads share the generators, so setting one back would repeat another thread's draws. A
generator is therefore touched only if this thread has drawn from it.

Python's profiling hook shows that. If a profiler already holds the hook, every thread's draws in
that time are taken back, so only a rescue may then run code twice.
"""

from __future__ import annotations

import contextlib
import pickle
import random
import re
import sys
import threading
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any, Callable, Dict, Iterator

import numpy as np
import torch

#: The states of some of the generators, by name, as plain data.
State = Dict[str, Any]

_TORCH_DRAWS = re.compile(
    "rand|uniform|normal_?$|bernoulli|nomial|poisson|exponential|geometric|cauchy|dropout|rrelu"
    "|standard_gamma|dirichlet"
)


def _of_torch(owner: Any, *device: int) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    def write(state: list[int]) -> None:
        owner.set_rng_state(torch.tensor(state, dtype=torch.uint8, device="cpu"), *device)

    return lambda: owner.get_rng_state(*device).tolist(), write


#: How to read each, and how to set it.
_ON_THE_HOST = {
    "python": (random.getstate, random.setstate),
    "numpy": (
        lambda: pickle.dumps(np.random.get_state(legacy=False)),
        lambda state: np.random.set_state(pickle.loads(state)),
    ),
    "torch": _of_torch(torch),
}


def _gpu_generators() -> dict[str, Any]:
    """Those of all the GPUs, since a model need not be on the current one. They are on the host."""
    count = len(torch.cuda.default_generators) if torch.cuda.is_initialized() else 0
    return {f"cuda:{index}": _of_torch(torch.cuda, index) for index in range(count)}


def _generators() -> dict[str, Any]:
    return {**_ON_THE_HOST, **_gpu_generators()}


def _now() -> State:
    return {name: read() for name, (read, _) in _generators().items()}


def _swap(state: State) -> State:
    """Set those generators, and return what they held."""
    held, generators = {}, _generators()
    for name, value in state.items():
        read, write = generators[name]
        held[name] = read()
        write(value)
    return held


def can_tell_threads_apart() -> bool:
    return threading.active_count() == 1 or not sys.getprofile()


@contextlib.contextmanager
def watched() -> Iterator[State]:
    """Afterwards, its value has the earlier state of each generator that this thread drew from."""
    before = _now()
    drawn: State = {}
    called: set[str] = set()
    try:
        with _generators_called() as called:
            yield drawn
    finally:
        after = _now()
        drawn.update({x: before[x] for x in before if x in called and before[x] != after[x]})


@contextlib.contextmanager
def undone() -> Iterator[State]:
    """This thread's draws are taken back. Afterwards, its value has the states that they left."""
    left: State = {}
    drawn: State = {}
    try:
        with watched() as drawn:
            yield left
    finally:
        left.update(_swap(drawn))


@contextlib.contextmanager
def replayed(drawn: State) -> Iterator[None]:
    """Within this, the draws that were `watched` come again."""
    held = _swap(drawn)
    try:
        with undone():
            yield
    finally:
        _swap(held)


@contextlib.contextmanager
def _generators_called() -> Iterator[set[str]]:
    """Those that this thread may use. Python's profiling hook sees one thread's calls alone."""
    if threading.active_count() == 1 or sys.getprofile():  # no need of it, or it is taken
        yield set(_generators())
        return
    called: set[str] = set()
    seen: set[CodeType] = set()
    of_torch = ["torch", *_gpu_generators()]

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            owner = getattr(function, "__self__", None)
            if owner is random.seed.__self__:  # type: ignore[attr-defined]
                called.add("python")
            elif _TORCH_DRAWS.search(function.__name__) and _is_torchs(owner):
                called.update(of_torch)
        elif event == "call" and frame.f_code not in seen:
            seen.add(frame.f_code)
            if _names_numpys_generator(frame):
                called.add("numpy")

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(None)


def _is_torchs(owner: Any) -> bool:
    """torch's functions are static methods, and have no owner."""
    return owner is None or issubclass(type(owner), torch.Tensor)


def _names_numpys_generator(frame: FrameType) -> bool:
    """The hook is not told of calls to NumPy's compiled code, so this reads their caller."""
    names, shared = frame.f_code.co_names, np.random.rand.__self__  # type: ignore[attr-defined]
    return any(
        x is np.random
        or (x is np and "random" in names)
        or (type(x) in (MethodType, BuiltinMethodType) and x.__self__ is shared)  # type: ignore[union-attr]
        for x in map(frame.f_globals.get, names)
    )

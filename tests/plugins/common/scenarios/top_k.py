"""Cases that every top-k assigner shares.

`prepare(kind, count, seed, half)` makes an input, and returns the framework's own call on it.
`half` is the dtype of what autocast makes narrow, if there is any.
"""

import contextlib
import itertools
from unittest import mock

import torch

from plugins.common.scenarios.helpers import attempt
from support import crowds, gpu_costs, memory, simulated_gpu


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _not_fused():
    """On a GPU these are cases of the assigners that work on lists. `fused.py` has the others."""
    if not simulated_gpu.started:
        return contextlib.nullcontext()
    return mock.patch("tritonsafe._dispatch.ties.problem", lambda *_: "the test says so")


def scenes(prepare, count):
    """Each thread ends its share with scalar code, so their number changes stock's bits."""
    found = {}
    for seed in crowds.SEEDS:
        for number, kind in enumerate(crowds.KINDS):
            with threads(1 + (seed + number) % 3), _not_fused():
                found[kind, seed] = prepare(kind, count + seed % 50 + number, seed, False)()
    return found


def few_boxes(prepare):
    """No size is too small for ours, since a trial may find it quicker."""
    scenes = itertools.product(crowds.KINDS, (1, 2, 3, 5), crowds.SEEDS)
    return [attempt(prepare(kind, count, seed + count, False)) for kind, count, seed in scenes]


def autocast(prepare, count):
    calls = [
        prepare(kind, count, seed, torch.bfloat16)
        for kind in crowds.KINDS[:4]
        for seed in crowds.SEEDS
    ]
    with torch.autocast("cpu", torch.bfloat16):
        return [call() for call in calls]


def costs(prepare, counts):
    """`{boxes: (launches, host syncs)}` and the last result, once the checks of a first call are over."""
    found = {}
    for count in counts:
        call = prepare("trained", count, 0, False)
        with _not_fused():
            result = call()
            with gpu_costs.counting() as counted:
                call()
        found[count] = counted.launches, counted.syncs + counted.uploads
    return found, result


def capped(prepare):
    """15,000 boxes, with less memory than stock needs for them."""
    call = prepare("tiny", 15_000, 0, False)
    with memory.address_space_limit(5 * 10**8):
        return call() is not None


def cases(assigners, count=100):
    """`assigners` maps a name to its `prepare`."""
    found = {}
    for name, prepare in assigners.items():
        found[f"case_{name}_scenes"] = lambda p=prepare: scenes(p, count)
        found[f"case_{name}_few"] = lambda p=prepare: few_boxes(p)
        found[f"case_{name}_autocast"] = lambda p=prepare: autocast(p, count)
        found[f"case_{name}_nan"] = lambda p=prepare: attempt(p("NaN", count, 0, False))
        found[f"case_{name}_capped"] = lambda p=prepare: capped(p)
        found[f"case_{name}_costs"] = lambda p=prepare: costs(p, (count, 3 * count))
    return found

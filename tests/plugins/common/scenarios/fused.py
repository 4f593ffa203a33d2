"""Cases that every fused assigner shares. They need a GPU, with or without tritonsafe.

`prepare(kind, count, seed, half)` is as in `top_k`. Its count may also be a `crowds.Workload`.
"""

import contextlib

import torch

from plugins.common.scenarios.helpers import attempt
from support import crowds, gpu_costs


def _under_autocast(call, half):
    with torch.autocast("cuda", half, enabled=bool(half)):
        return call()


def scenes(prepare, half=None, count=40):
    return {
        (kind, seed): _under_autocast(
            prepare(kind, count + seed % 50 + number, seed + number, half), half
        )
        for seed in crowds.SEEDS
        for number, kind in enumerate(crowds.KINDS)
    }


def few_boxes(prepare):
    workloads = [crowds.Workload(counts, 160) for counts in ((1,), (0, 2, 1, 0), (3, 1))]
    calls = [
        prepare(kind, x, seed, None) for kind in crowds.KINDS for seed, x in enumerate(workloads)
    ]
    return [attempt(call) for call in calls]


@contextlib.contextmanager
def _deterministic(is_on=True):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def deterministic(prepare):
    """torch then fills new memory with NaN."""
    with _deterministic():
        return prepare("duplicates", 30, 0, None)()


def costs(prepare, workloads, within=()):
    """For each workload its costs and its result, once the checks of a first call are over."""

    def counted(workload, is_deterministic):
        call = prepare("trained", workload, 0, None)
        with _deterministic(is_deterministic), gpu_costs.counting(within=within) as found:
            return found, call()

    counted(crowds.SMALL_BATCHES["few"], False)
    found = {}
    for name, workload in workloads.items():
        own, result = counted(workload, False)
        own.deterministic = counted(workload, True)[0].deterministic
        found[name] = own, result
    return found


def cases(assigners, within=()):
    """`assigners` maps a name to its `prepare`. Only the work `within` those functions is counted."""
    kinds = {
        "float32": scenes,
        "float16": lambda prepare: scenes(prepare, torch.float16),
        "bfloat16": lambda prepare: scenes(prepare, torch.bfloat16),
        "few": few_boxes,
        "nan": lambda prepare: attempt(prepare("NaN", 40, 0, None)),
        "deterministic": deterministic,
        "costs": lambda prepare: costs(prepare, crowds.SMALL_BATCHES, within),
        "full_costs": lambda prepare: costs(prepare, crowds.BATCHES, within),
    }
    return {
        f"case_{name}_fused_{kind}": lambda case=case, prepare=prepare: case(prepare)
        for name, prepare in assigners.items()
        for kind, case in kinds.items()
    }

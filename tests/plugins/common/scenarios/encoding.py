"""Masks for each framework's `scenarios/evaluation.py`, and the cases that those share.

A framework's `evaluate(masks)` takes `(masks, height, width)` through its own evaluation.
"""

import hashlib
import os
import random
import tempfile
from unittest import mock

import numpy as np
import torch

from plugins.common.scenarios.helpers import inputs_device
from support import features, mutation


def ellipses(count, height, width, seed=0, most=20):
    """Some are cut by an edge, and the third is blank."""
    chance = random.Random(seed)
    y, x = torch.arange(height, device="cpu")[:, None], torch.arange(width, device="cpu")
    masks = torch.zeros(count, height, width, dtype=torch.bool, device="cpu")
    for mask in masks:
        row, column = chance.randrange(height), chance.randrange(width)
        tall, wide = chance.uniform(1, most), chance.uniform(1, most)
        mask[:] = ((y - row) / tall) ** 2 + ((x - column) / wide) ** 2 <= 1
    masks[2:3] = False
    return masks.to(inputs_device())


def digest(result):
    """It tells bytes from text and lists from tuples, and keeps the order of keys."""
    return hashlib.sha1(repr(_plain(result)).encode()).hexdigest()


def _plain(x):
    """`repr` would round a tensor, and leave out the middle of a long one."""
    if isinstance(x, (torch.Tensor, np.ndarray)):
        return x.dtype, x.shape, x.tolist()
    if isinstance(x, dict):
        return {key: _plain(value) for key, value in x.items()}
    return type(x)(map(_plain, x)) if type(x) in (list, tuple) else x


def taken(evaluate):
    """Each of these is large enough for our code."""
    small, large = ellipses(12, 200, 230), ellipses(6, 310, 290, most=400)
    corners = torch.zeros(4, 400, 333, dtype=torch.bool)
    corners[0] = corners[1, 0, 0] = corners[2, -1, -1] = corners[3, :, 5:7] = True
    inputs = {
        "small": small,
        "large": large,
        "corners": corners,
        "noise": torch.rand(3, 420, 421) < 0.5,
        "bytes": small.byte(),
        "cropped": ellipses(12, 250, 300, seed=1)[:, 7:, 3:-9],
        "repeated": large[:1].expand(7, -1, -1),
        "one row": torch.rand(2, 1, 300_000) < 0.01,
        "one column": torch.rand(2, 300_000, 1) < 0.01,
    }
    return {name: digest(evaluate(masks)) for name, masks in inputs.items()}


def left(evaluate):
    """The results or the errors, for masks that our code must leave to stock."""
    masks = ellipses(12, 200, 230)
    two_values = masks.byte()
    two_values[-1, 50:60, 50:60], two_values[-1, 55, 55] = 1, 2
    inputs = {
        "two values": two_values,
        "255": masks.byte() * 255,
        "fractions": masks * 0.5,
        "past a byte": masks * 256,
        "by columns": masks.transpose(1, 2),
        "few": masks[:2],
        "none": masks[:0],
        "no rows": masks[:, :0],
        "flat": masks.flatten(1),
        "with channels": masks[:, None],
    }
    return {name: outcome(evaluate, masks) for name, masks in inputs.items()}


def outcome(evaluate, *args):
    try:
        return digest(evaluate(*args))
    except Exception as error:
        return repr(error)[:100]


def on_a_gpu(evaluate):
    """`{masks: (launches, syncs, bytes sent to the host, result)}`, and then `taken` and `left`."""
    if not features.has("dispatch_modes"):
        return "absent"
    from support import gpu_costs, simulated_gpu

    costs = {}
    with simulated_gpu.running(kernels=features.has("every_kernel"), holds_inputs=True):
        results = taken(evaluate), left(evaluate)  # a first call also probes, and checks the kernel
        for count in (12, 24):
            masks = ellipses(count, 200, 230)
            with gpu_costs.counting() as counted, _counting_real_moves():
                result = evaluate(masks)
            costs[count] = counted.launches, counted.syncs, counted.host_bytes, digest(result)
    return costs, results


def _counting_real_moves():
    """`gpu_costs` counts each call of `cpu`, even on the host, and no call of `to`."""

    def cpu(x, counted=torch.Tensor.cpu):
        return counted(x) if x.is_cuda else x

    def to(x, *args, stock=torch.Tensor.to, **options):
        is_to_host = [str(arg) for arg in args] == ["cpu"]
        return cpu(x) if is_to_host else stock(x, *args, **options)

    return mock.patch.multiple(torch.Tensor, cpu=cpu, to=to)


def mutants(owner, name, op, arguments):
    """Whether the op ran for a copy of the function, and for each mutant. All keep their results."""
    if os.environ.get("TRITONSAFE_DISABLE"):
        return "absent"
    import tritonsafe
    from tritonsafe._patches import activation
    from tritonsafe._reporting import log

    function, folder, found = vars(owner)[name], tempfile.mkdtemp(dir="."), []
    target = f"{function.__module__}:{function.__qualname__}"
    (row,) = (x.patch for y in activation.plugins for x in y.patches if x.patch.target == target)

    def calls():
        return sum(x["calls"] for x in tritonsafe.status()["ops"][op])

    copy, *others = mutation.forks(function)
    signature = copy.splitlines()[0]  # a change to an annotation is no mutant
    for source in [copy, *(x for x in others if x.startswith(signature))]:
        with log.muted(), mutation.installed(owner, name, source, folder):
            fork, before = vars(owner)[name], calls()
            assert outcome(row.replacement, fork, *arguments) == outcome(fork, *arguments), source
            found.append(calls() > before)
    return found

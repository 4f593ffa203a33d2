"""Runs the `case_*` functions of a module that never imports tritonsafe, and pickles the outcomes.

Each starts from the same seeds, and the random state that it leaves is part of its outcome. With
`TEST_GPU` set, the tensors that a case makes are on a simulated GPU: see `support.simulated_gpu`.
"""

import collections
import importlib
import pickle
import random
import sys
import traceback
from types import SimpleNamespace

import numpy as np
import torch

from support import simulated_gpu
from support.counts import DECLINED, Counts


def _counts():
    """What has run so far, under the names that `Counts` describes."""
    gpu = simulated_gpu.started and simulated_gpu.started.ptx
    counts = collections.Counter(f"ptx {launch.name}" for launch in (gpu.launches if gpu else ()))
    if "tritonsafe._patches.activation" in sys.modules:
        found = sys.modules["tritonsafe"].status()
        for plugin in found["plugins"]:
            for patch in plugin["patches"]:
                counts[patch["target"].partition(":")[2]] += patch["calls"]
                if patch["detail"].startswith(DECLINED):
                    counts[f"declined: {patch['target']}: {patch['detail']}"] += 1
        for op, candidates in found["ops"].items():
            counts.update({f"{op}/{c['name']}": c["calls"] for c in candidates})
        for repair in sys.modules["tritonsafe"].repairs():
            counts[f"repaired {repair['op']}"] += repair["count"]
    return counts


def _outcome(case):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    before, value, error, trace = _counts(), None, None, ""
    try:
        value = case()
    except Exception as raised:
        error = "\n".join(traceback.format_exception_only(type(raised), raised))
        trace = traceback.format_exc()
    states = [torch.rand(1).item(), np.random.rand(), random.random()]
    if torch.cuda.is_initialized():
        states.append(torch.rand(1, device="cuda").item())
    after = _counts()
    ran = Counts(after - before, listed=after)
    return SimpleNamespace(value=value, error=error, trace=trace, random=states, ran=ran)


def _count_only_calls_on_the_gpu():
    """A GPU's assigner is first probed on the CPU, where ops take other paths."""
    from tritonsafe._dispatch.registry import Op

    def dispatch(op, backend, device, args, stock=Op._dispatch):
        before = {x: x.calls for x in (*op.others, op.reference)}
        try:
            return stock(op, backend, device, args)
        finally:
            for implementation in before if device.type == "cpu" else ():
                implementation.calls = before[implementation]

    Op._dispatch = dispatch


def load(scenario):
    """The scenario `mmdet.heads` is the module in tests/plugins/mmdet/scenarios/heads.py."""
    folder, _, name = scenario.partition(".")
    return importlib.import_module(f"plugins.{folder}.scenarios.{name}")


def main(scenario, path, *wanted):
    cases = vars(load(scenario))
    names = wanted or [name[5:] for name in cases if name.startswith("case_")]
    if simulated_gpu.started:
        _count_only_calls_on_the_gpu()
    outcomes = {name: _outcome(cases[f"case_{name}"]) for name in names}
    if "tritonsafe._patches.activation" in sys.modules:
        plugins = sys.modules["tritonsafe"].status()["plugins"]
        outcomes["trials"] = sys.modules["tritonsafe"].status().get("trials")
        outcomes["patches"] = [patch for plugin in plugins for patch in plugin["patches"]]
    with open(path, "wb") as file:
        pickle.dump(outcomes, file)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs the `case_*` functions of a module that never imports tritonsafe, and pickles the outcomes.

Each starts from the same seeds, and the random state that it leaves is part of its outcome. With
`TEST_GPU=kernels` tritonsafe takes its GPU branches and runs compiled PTX, and with
`TEST_GPU="no kernels"` it takes those of a GPU that has no Triton. With `TEST_CUDA=1` torch's
ops have CUDA's semantics, without which the fused assigners do not run.
"""

import collections
import contextlib
import importlib
import os
import pickle
import random
import sys
import traceback
from types import SimpleNamespace

import numpy as np
import torch

from support import pretend_gpu, ptx

_gpu = ptx.Gpu()


def _counts():
    """How often each patch and implementation has run, and each op has been repaired.

    A patch's reason for declining a call counts once, when it is new.
    """
    counts = collections.Counter(f"ptx {launch.name}" for launch in _gpu.launches)
    if "tritonsafe._patches.activation" in sys.modules:
        found = sys.modules["tritonsafe"].status()
        for plugin in found["plugins"]:
            for patch in plugin["patches"]:
                counts[patch["target"].partition(":")[2]] += patch["calls"]
                if patch["detail"].startswith("some calls ran the stock code"):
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
    states = torch.rand(1).item(), np.random.rand(), random.random()
    ran = _counts() - before
    return SimpleNamespace(value=value, error=error, trace=trace, random=states, ran=ran)


def main(module, path, *wanted):
    cases = vars(importlib.import_module(f"plugins.scenarios.{module}"))
    names = wanted or [name[5:] for name in cases if name.startswith("case_")]
    with contextlib.ExitStack() as stack:
        if kind := os.environ.get("TEST_GPU"):
            stack.enter_context(pretend_gpu.pretending(kernels=kind == "kernels"))
        if kind == "kernels":
            stack.enter_context(ptx.simulating("sm_80")).launches = _gpu.launches
        if os.environ.get("TEST_CUDA"):
            stack.enter_context(importlib.import_module("support.cuda_semantics").as_on_cuda())
        outcomes = {name: _outcome(cases[f"case_{name}"]) for name in names}
    if "tritonsafe._patches.activation" in sys.modules:
        plugins = sys.modules["tritonsafe"].status()["plugins"]
        outcomes["trials"] = sys.modules["tritonsafe"].status().get("trials")
        outcomes["patches"] = [patch for plugin in plugins for patch in plugin["patches"]]
    with open(path, "wb") as file:
        pickle.dump(outcomes, file)


if __name__ == "__main__":
    main(*sys.argv[1:])

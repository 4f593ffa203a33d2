"""One run of a job, in a process of its own.

    python -m tritonsafe_bench.jobs.process MODULE DEVICE THREADS SIDE

Its folder holds `data.yaml`, and gets `run.json`.
"""

from __future__ import annotations

import hashlib
import importlib
import json
import sys
from pathlib import Path
from typing import Any, Iterable, NamedTuple

import numpy as np
import torch

import tritonsafe
from tritonsafe_bench.jobs import data_sets
from tritonsafe_bench.jobs.clock import Clock


class Ending(NamedTuple):
    """What a job's `run(data, side, device, clock)` returns."""

    weights: dict[str, torch.Tensor]
    metrics: dict[str, float]
    #: The arrays that the metrics were computed from. A weak model's mAP alone would show little.
    evidence: list[Any]
    predictions: int


def use_batch_statistics(model: torch.nn.Module) -> None:
    """For validation. After so few steps, running statistics send every box out of the image."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean = module.running_var = None


def digest(arrays: Iterable[Any]) -> str:
    found = hashlib.sha256()
    for array in arrays:
        array = np.asarray(array.detach().cpu() if isinstance(array, torch.Tensor) else array)
        found.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return found.hexdigest()


def _patches_that_ran() -> dict[str, int]:
    patches = (patch for plugin in tritonsafe.status()["plugins"] for patch in plugin["patches"])
    return {patch["target"]: patch["calls"] for patch in patches if patch["calls"]}


def main(module: str, device_name: str, threads: str, side: str) -> None:
    job = importlib.import_module(f"tritonsafe_bench.jobs.{module}")
    device, data = torch.device(device_name), data_sets.read(Path("data.yaml"))
    clock = Clock(device)
    torch.set_num_threads(int(threads))
    ending: Ending = job.run(data, int(side), device, clock)
    run = {
        "seconds": clock.seconds,
        "parts_s": clock.parts,
        "weights_sha256": digest(ending.weights.values()),
        "predictions_sha256": digest(ending.evidence),
        "metrics": ending.metrics,
        "predictions_per_image": ending.predictions / len(data.val),
        "patches": _patches_that_ran(),
    }
    Path("run.json").write_text(json.dumps(run), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])

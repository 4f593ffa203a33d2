"""Choosing the jobs, and checking and timing each."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tritonsafe_bench.contest import OURS
from tritonsafe_bench.jobs import data_sets

OP = "jobs"

#: What two runs must share, by its name in a message.
_COMPARED = {"weights": "weights_sha256", "predictions": "predictions_sha256", "metrics": "metrics"}


class Size(NamedTuple):
    #: For training. Validation has a quarter as many.
    images: int
    #: The pixels to which the framework resizes.
    side: int
    #: Of a generated image.
    width: int = 640


class Model(NamedTuple):
    name: str
    module: str
    needs: tuple[str, ...]
    on_a_cpu: Size
    on_a_gpu: Size
    quick: Size


MODELS = (
    Model(
        "torchvision Mask R-CNN",
        "mask_rcnn",
        needs=("torchvision", "torchmetrics", "pycocotools"),
        on_a_cpu=Size(4, 800),
        on_a_gpu=Size(32, 800),
        quick=Size(2, 96, width=128),
    ),
    Model(
        "ultralytics YOLO26n-seg",
        "yolo",
        needs=("ultralytics",),
        on_a_cpu=Size(16, 640),
        on_a_gpu=Size(64, 640),
        quick=Size(4, 128, width=128),
    ),
)


class Job(NamedTuple):
    model: Model
    size: Size
    data_name: str
    data: data_sets.Recipe | data_sets.DataSet
    op: str = OP

    @property
    def name(self) -> str:
        return f"{self.model.name}, {self.data_name}"


def _counts(size: Size) -> dict[str, int]:
    return {"train": size.images, "val": -(-size.images // 4)}


def chosen(
    device: torch.device, quick: bool, data: Path | None = None, images: int | None = None
) -> list[Job]:
    """Raises `BadDataSet` if `data` cannot be used."""
    jobs = []
    for model in MODELS:
        size = model.quick if quick else model.on_a_gpu if device.type == "cuda" else model.on_a_cpu
        size = size._replace(images=images or size.images)
        if data is None:
            jobs += [Job(model, size, name, recipe) for name, recipe in data_sets.RECIPES.items()]
        else:
            jobs.append(Job(model, size, data.name, data_sets.read(data, _counts(size))))
    return jobs


def run_once(job: Job, data: data_sets.DataSet, device: torch.device, name: str) -> dict[str, Any]:
    """A contender's row, from a fresh process in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        data_sets.copy(data, Path(folder))
        environment = {
            **os.environ,
            "TRITONSAFE_DISABLE": "" if name == OURS else "1",
            "TRITONSAFE_CACHE": folder,  # or `tritonsafe why` would show this run
            "YOLO_CONFIG_DIR": folder,
            "YOLO_OFFLINE": "true",
            "YOLO_AUTOINSTALL": "false",
        }
        arguments = job.model.module, device, torch.get_num_threads(), job.size.side
        command = [sys.executable, "-m", "tritonsafe_bench.jobs.process", *map(str, arguments)]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        elapsed = time.perf_counter() - start
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            outcome = "out of memory" if "out of memory" in last.lower() else "crashed"
            detail = f"status {done.returncode}: {last:.200}"
            return {"name": name, "outcome": outcome, "detail": detail}
        run = json.loads(Path(folder, "run.json").read_text(encoding="utf-8"))
    seconds = run.pop("seconds")
    times = {"median_s": seconds, "p25_s": seconds, "p75_s": seconds, "rounds": 1}
    return {
        "name": name,
        "outcome": "ok",
        **times,
        "peak_bytes": None,
        "startup_s": elapsed - seconds,
        **run,
    }


def _differences(a: dict[str, Any], b: dict[str, Any]) -> str:
    """As text, so that NaN equals itself."""
    return ", ".join(name for name, key in _COMPARED.items() if str(a[key]) != str(b[key]))


def _rows(job: Job, data: data_sets.DataSet, device: torch.device) -> list[dict[str, Any]]:
    """Ours goes first, so that a cold disk cache counts against it."""
    ours, stock = (run_once(job, data, device, name) for name in (OURS, "stock"))
    if ours["outcome"] != "ok":
        return [ours, stock]
    if stock["outcome"] != "ok":
        ours.update(outcome="unchecked", detail="stock did not end")
    elif differences := _differences(ours, stock):
        again = run_once(job, data, device, "stock")
        if again["outcome"] == "ok" and _differences(again, stock):  # as with a GPU's atomic sums
            ours.update(outcome="unchecked", detail="two runs of stock differ")
        else:
            ours = {"name": OURS, "outcome": "wrong", "detail": f"it has other {differences}"}
    return [ours, stock]


def measure(job: Job, device: torch.device) -> dict[str, Any]:
    """One entry of the results."""
    entry: dict[str, Any] = {"op": job.op, "case": job.name, "contenders": []}
    if absent := [name for name in job.model.needs if importlib.util.find_spec(name) is None]:
        return {**entry, "skipped": f"it needs {', '.join(absent)}"}
    with tempfile.TemporaryDirectory() as folder:
        data = job.data
        if isinstance(data, data_sets.Recipe):
            path = data_sets.generate(data, _counts(job.size), job.size.width, Path(folder))
            data = data_sets.read(path)
        entry["contenders"] = _rows(job, data, device)
    entry["data"] = {
        "train_images": len(data.train),
        "val_images": len(data.val),
        "objects_per_image": data.objects_per_image,
        "side": job.size.side,
    }
    return entry

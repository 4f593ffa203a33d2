"""ultralytics on many polygons: its loader's samples and masks, and a rescued step of YOLO26-seg.

Both are on the CPU, where a loader runs for every user.
"""

from __future__ import annotations

import contextlib
import importlib.util
import random
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch

import tritonsafe
from tritonsafe_bench.cases.frameworks import missing
from tritonsafe_bench.contest import OURS, Case, Contender, Contest
from tritonsafe_bench.jobs.data_sets import RECIPES, Recipe, generate

#: The polygons, the image's side, and the largest radius.
_IMAGES = (30, 640, 120), (300, 640, 30), (1000, 1280, 30)

#: The objects of each data set, at 640 px.
_DATA_SETS = {
    "7 polygons": RECIPES["ordinary"],
    "150 polygons": RECIPES["dense"],
    "7 large polygons": Recipe((7,), (300 / 640, 470 / 640), classes=10),
    "1 polygon": RECIPES["ordinary"]._replace(counts=(1,)),
}

#: ultralytics' default.
_BATCH = 16

#: What a rescued step may take. An ordinary one needs 1 GB.
_ROOM = 25 * 10**8


def _blobs(count: int, side: int, largest: int, seed: int = 0) -> Any:
    """With wavy edges, and the 1,000 points that the loader gives each."""
    chance, angle = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, 1000)
    radius = np.exp(chance.uniform(np.log(3), np.log(largest), (count, 1)))
    radius = radius * (1 + 0.3 * np.sin(angle * chance.integers(2, 7, (count, 1))))
    around = radius[..., None] * np.stack([np.cos(angle), np.sin(angle)], -1)
    return (chance.uniform(0, side, (count, 1, 2)) + around).clip(0, side).astype(np.float32)


def _masks(count: int, side: int, largest: int) -> Contest:
    from ultralytics.data.utils import polygons2masks_overlap

    run = partial(polygons2masks_overlap, (side, side), _blobs(count, side, largest), 4)

    def patch() -> None:
        tritonsafe.activate()
        polygons2masks_overlap((8, 8), _blobs(1, 8, 4), 4)  # a first call runs the probes

    def tensors(result: Any) -> Any:
        return [torch.from_numpy(x) for x in result]

    stock = Contender("stock", run, tensors, tritonsafe.deactivate, count * side**2)
    return Contest([Contender(OURS, run, tensors, patch), stock], least_rounds=9)


def _samples(recipe: Recipe, mode: str) -> Contest:
    """A batch for segmentation with the default settings, from reading files to collating."""
    from ultralytics.cfg import get_cfg
    from ultralytics.data.build import build_yolo_dataset

    folder = tempfile.TemporaryDirectory()  # it lasts as long as `run` does
    generate(recipe, {"train": _BATCH, "val": 0}, 640, Path(folder.name))
    data = {"names": dict.fromkeys(range(recipe.classes), ""), "channels": 3}
    config, images = get_cfg(overrides={"task": "segment"}), f"{folder.name}/images/train"
    data_set = build_yolo_dataset(config, images, _BATCH, data, mode=mode, rect=mode == "val")

    def run(_: Any = folder) -> list[torch.Tensor]:
        random.seed(0)
        np.random.seed(0)
        batch = data_set.collate_fn([data_set[index] for index in range(_BATCH)])
        return [x for x in batch.values() if isinstance(x, torch.Tensor)]

    def warm(switch: Callable[[], object]) -> None:
        switch()
        run()  # a first call runs the probes, and fills the buffer that mosaics draw on

    ours = Contender(OURS, run, prepare=partial(warm, tritonsafe.activate))
    stock = Contender("stock", run, prepare=partial(warm, tritonsafe.deactivate))
    return Contest([ours, stock], least_rounds=9)


def _batch(*images: tuple[int, int]) -> dict[str, Any]:
    from ultralytics.data.utils import polygons2masks_overlap

    maps, boxes = [], []
    for seed, (count, largest) in enumerate(images):
        polygons = _blobs(count, 640, largest, seed)
        numbers, order = polygons2masks_overlap((640, 640), polygons, 4)
        low, high = polygons[order].min(1), polygons[order].max(1)
        maps.append(torch.from_numpy(numbers).int())
        boxes.append(torch.from_numpy(np.concatenate([(low + high) / 2, high - low], 1) / 640))
    owners = torch.cat([torch.full((len(x),), float(n)) for n, x in enumerate(boxes)])
    return {
        "img": torch.rand(len(images), 3, 640, 640),
        "batch_idx": owners,
        "cls": owners[:, None] * 0,
        "bboxes": torch.cat(boxes),
        "masks": torch.stack(maps),
        "sem_masks": torch.zeros(len(images), 160, 160),
    }


@contextlib.contextmanager
def _little_room() -> Iterator[None]:
    import resource

    (used,) = re.findall(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int(used) * 1024 + _ROOM, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _steps() -> Contest:
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg

    tritonsafe.activate()
    torch.manual_seed(0)
    model = YOLO("yolo26n-seg.yaml").model.train()
    model.args = get_cfg()

    def step(batch: dict[str, Any]) -> bool:
        loss = model(batch)[0].sum()
        loss.backward()
        return bool(loss.isfinite())

    rescued = _little_room()(partial(step, _batch((2000, 20), (8, 120))))
    ordinary = partial(step, _batch((8, 120), (8, 120)))
    return Contest([Contender(OURS, rescued), Contender("an ordinary step", ordinary)])


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if importlib.util.find_spec("ultralytics") is None:
        yield Case("polygons", "ultralytics", partial(missing, "ultralytics"))
        return
    for image in _IMAGES:
        yield Case("polygons", "masks of {:,} at {} px".format(*image), partial(_masks, *image))
    for name, recipe in _DATA_SETS.items():
        for mode, kind in (("train", "mosaics"), ("val", "validation samples")):
            title = f"{_BATCH} {kind}, {name} an image"
            yield Case("polygons", title, partial(_samples, recipe, mode))
    if device.type == "cpu" and sys.platform == "linux":
        yield Case("polygons", "a rescued YOLO26n-seg step of 2,000", _steps, needs_bytes=_ROOM)

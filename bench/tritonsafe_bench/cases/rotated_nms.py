"""The installed ultralytics' rotated NMS, patched and stock."""

from __future__ import annotations

import importlib
import importlib.util
import math
from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases.frameworks import missing
from tritonsafe_bench.contest import OURS, Case, Contender, Contest


def _uniform(count: int, columns: int) -> Tensor:
    return torch.rand(count, columns, generator=torch.Generator().manual_seed(columns))


def _scattered(count: int) -> Tensor:
    """One class in a 1024 px image, with sides of 8 to 68 px."""
    x = _uniform(count, 5)
    return torch.cat([x[:, :2] * 1024, 8 + x[:, 2:4] * 60, x[:, 4:] * math.pi], 1)


def _detections(objects: int, count: int) -> Tensor:
    """Each is within a few pixels and degrees of its object."""
    noise = torch.randn(count, 5, generator=torch.Generator().manual_seed(0))
    return _scattered(objects)[torch.arange(count) % objects] + noise * torch.tensor(
        [2, 2, 2, 2, 0.05]
    )


def _piled(count: int) -> Tensor:
    """Centres within 30 px, and sides of 60 to 800 px."""
    x = _uniform(count, 5)
    return torch.cat([500 + x[:, :2] * 30, 60 * (40 / 3) ** x[:, 2:4], x[:, 4:] * math.pi], 1)


#: The last is the worst case: every pair overlaps, and hardly a box goes.
_INPUTS: dict[str, tuple[Callable[[int], Tensor], float, tuple[int, ...]]] = {
    "scattered": (_scattered, 0.7, (300, 1000, 8000, 30_000)),
    "on 80 objects": (partial(_detections, 80), 0.7, (8000, 30_000)),
    "on one object": (partial(_detections, 1), 0.7, (8000,)),
    "in one pile": (_piled, 0.99, (8000,)),
}


def _nms() -> Any:
    if importlib.util.find_spec("ultralytics.utils.nms") is None:
        return importlib.import_module("ultralytics.utils.ops").nms_rotated
    module = importlib.import_module("ultralytics.utils.nms")
    return partial(module.TorchNMS.fast_nms, iou_func=module.batch_probiou)


def _chunked(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The matrix above its diagonal, some rows at a time."""
    iou = importlib.import_module("ultralytics.utils.metrics").batch_probiou
    order = scores.argsort(descending=True)
    boxes, goes = boxes[order], torch.zeros_like(order, dtype=torch.bool)
    step = max(1, (2**17 if boxes.device.type == "cpu" else 2**23) // len(boxes))
    for start in range(0, len(boxes), step):
        goes[start:] |= (iou(boxes[start : start + step], boxes[start:]).triu(1) > threshold).any(0)
    return order[~goes]


def _contest(kind: str, count: int, device: torch.device) -> Contest:
    make, threshold, _ = _INPUTS[kind]
    arguments = make(count).to(device), _uniform(count, 1)[:, 0].to(device), threshold
    run = partial(_nms(), *arguments)

    def patch() -> None:
        tritonsafe.activate()
        run()  # a first call runs the probes

    stock = Contender("stock", run, prepare=tritonsafe.deactivate, needs_bytes=26 * count**2)
    chunked = Contender("chunked torch", partial(_chunked, *arguments))
    return Contest([Contender(OURS, run, prepare=patch), stock, chunked])


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if importlib.util.find_spec("ultralytics") is None:
        yield Case("rotated_nms", "ultralytics", partial(missing, "ultralytics"))
        return
    for kind, (_, threshold, counts) in _INPUTS.items():
        for count in counts:
            name = f"{count:,} boxes {kind}, threshold {threshold}"
            yield Case("rotated_nms", name, partial(_contest, kind, count, device))

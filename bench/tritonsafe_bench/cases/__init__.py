"""The cases.

Each module here that has a `cases(device, quick)` takes part. That yields its cases without making
any input.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import pkgutil
from typing import Sequence

import torch

from tritonsafe_bench.contest import Case

#: On a GPU the bench stops after some minutes, so what says most about a job goes first.
_FIRST = ["assigners", "training", "detr", "plugins", "match_boxes", "mask_losses", "rotated_nms"]


def _every_case(device: torch.device, quick: bool) -> list[Case]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    modules = [module for module in map(importlib.import_module, names) if hasattr(module, "cases")]
    return [case for module in modules for case in module.cases(device, quick)]


def op_names() -> list[str]:
    """What `--op` takes, in the order in which they run."""
    names = [case.op for case in _every_case(torch.device("cpu"), quick=True)]
    return list(dict.fromkeys([*_FIRST, *names]))


def chosen(ops: Sequence[str] | None, device: torch.device, quick: bool) -> list[Case]:
    """With `quick`, an op that is named gets its first case if it has no quick one."""
    every = _every_case(device, quick)
    found: list[Case] = []
    for op in dict.fromkeys(ops or op_names()):
        own = [case for case in every if case.op == op]
        found += ([case for case in own if case.in_quick] or own[: bool(ops)]) if quick else own
    return found


def framework_versions() -> dict[str, str]:
    names = (
        "torchvision",
        "torchmetrics",
        "detectron2",
        "mmdet",
        "onedl-mmdetection",
        "ultralytics",
        "transformers",
        "rfdetr",
        "super-gradients",
        "yolox",
        "pixeltable-yolox",
        "segment-anything",
        "segment-anything-py",
        "SAM-2",
    )
    installed = {d.metadata["Name"]: d.version for d in importlib.metadata.distributions()}
    return {name: installed[name] for name in names if name in installed}

"""The cases. Each module has a `cases(device, quick)` that yields them without making any input."""

from __future__ import annotations

import importlib.metadata
from typing import Sequence

import torch

from tritonsafe_bench.cases import frameworks, indexing, joining, matching, searching, small
from tritonsafe_bench.contest import Case

OPS = (
    *("match_boxes", "nonzero", "masked_select", "stack", "pack", "collate", "reshape"),
    *("index", "index_put_", "gather", "index_select", "small", "plugins", "training"),
)


def chosen(ops: Sequence[str] | None, device: torch.device, quick: bool) -> list[Case]:
    """With `quick`, an op that is named gets its first case if it has no quick one."""
    modules = (matching, searching, joining, indexing, small, frameworks)
    every = [case for module in modules for case in module.cases(device, quick)]
    found: list[Case] = []
    for op in dict.fromkeys(ops or OPS):
        own = [case for case in every if case.op == op]
        found += ([case for case in own if case.in_quick] or own[: bool(ops)]) if quick else own
    return found


def framework_versions() -> dict[str, str]:
    names = ("torchvision", "detectron2", "mmdet", "onedl-mmdetection")
    installed = {d.metadata["Name"]: d.version for d in importlib.metadata.distributions()}
    return {name: installed[name] for name in names if name in installed}

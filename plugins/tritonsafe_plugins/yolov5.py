"""YOLOv5, YOLOv7 and their forks, on today's torch and NumPy.

They are checkouts whose code is in `utils`, which is anybody's name. So the package is known by its
loss, and is then guarded whole, since forks copy each fault into classes and files of their own.
"""

from __future__ import annotations

import ast
import threading
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

import torch

from tritonsafe import Guard, Intercept, Plugin, Replace
from tritonsafe.plugin import expect, report_repair

#: Where each generation keeps `build_targets`, the newest first.
_LOSS_FILES = ("loss.py", "general.py", "utils.py")


def _is_yolo(package: ModuleType) -> str | None:
    """By the source, since importing another project's modules could have any effect."""
    folders = getattr(package, "__path__", ())
    for path in (Path(folder, name) for folder in folders for name in _LOSS_FILES):
        try:
            text = path.read_bytes()
            if b"anchor_t" in text and _matches_anchors_by_ratio(ast.parse(text)):
                return None
        except (OSError, SyntaxError, ValueError):
            continue
    return "it is another project's: it has no build_targets with YOLOv5's anchor_t"


def _matches_anchors_by_ratio(tree: ast.Module) -> bool:
    return any(
        isinstance(node, ast.Constant) and node.value == "anchor_t"
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef) and function.name == "build_targets"
        for node in ast.walk(function)
    )


class _Call(threading.local):
    """The `build_targets` that is running."""

    device: torch.device | None = None
    is_reported = False


_call = _Call()


def _noting_device(stock: Callable[..., Any], loss: Any, p: Any, targets: Any, *rest: Any) -> Any:
    _call.device, _call.is_reported = targets.device, False
    try:
        return stock(loss, p, targets, *rest)
    finally:
        _call.device = None


def _device_of_targets(literal: str) -> Any:
    if _call.device in (None, torch.device(literal)):
        return literal
    if not _call.is_reported:
        _call.is_reported = True
        report_repair(
            "device", f"nothing matched; made the empty results on {_call.device}, not {literal}"
        )
    return _call.device


def _names_a_gpu(function: Any) -> str | None:
    if function.__code__.co_varnames[2:3] != ("targets",):
        return "its second argument is not the targets"
    if "cuda:0" not in function.__code__.co_consts:
        return "it does not name cuda:0"
    return expect(uses="one_hot topk xywh2xyxy")(function)


def _on_the_right_gpu(method: str) -> list[Replace | Intercept]:
    target, reason = f"utils.loss:{method}", "an empty batch makes its tensors on cuda:0"
    return [
        Intercept(target, reason, {"'cuda:0'": _device_of_targets}, _names_a_gpu),
        Replace(target, reason, _noting_device, _names_a_gpu),
    ]


_OTA_METHODS = (
    "ComputeLossOTA.build_targets",
    "ComputeLossBinOTA.build_targets",
    "ComputeLossAuxOTA.build_targets",
    "ComputeLossAuxOTA.build_targets2",
)

plugin = Plugin(
    "yolov5",
    [
        Guard(
            "utils:*",
            "it uses np.int and np.trapz, clamps to a float, and indexes across devices",
            _is_yolo,
        ),
        *(patch for method in _OTA_METHODS for patch in _on_the_right_gpu(method)),
    ],
)

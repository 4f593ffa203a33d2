"""YOLOv5, YOLOv7 and their forks, on today's torch and NumPy.

They are checkouts whose code is in `utils`, which is anybody's name. So the package is known by its
loss, and is then guarded whole, since forks copy each fault into classes and files of their own.
"""

from __future__ import annotations

import ast
import functools
import sys
import threading
from pathlib import Path
from typing import Any, Callable

import torch

from tritonsafe import Guard, Intercept, Plugin, Replace
from tritonsafe.plugin import expect, report_repair
from tritonsafe_kernels.errors import reraise_interruption

#: Where each generation keeps `build_targets`, the newest first.
_LOSS_FILES = ("loss.py", "general.py", "utils.py")


def _is_yolo(_: object) -> str | None:
    """A check on the project that the target belongs to."""
    if _has_yolos_loss(tuple(getattr(sys.modules.get("utils"), "__path__", ()))):
        return None
    return "it is another project's: its utils has no build_targets with YOLOv5's anchor_t"


@functools.lru_cache(maxsize=None)
def _has_yolos_loss(folders: tuple[str, ...]) -> bool:
    """By the source, since importing another project's modules could have any effect."""
    for path in (Path(folder, name) for folder in folders for name in _LOSS_FILES):
        try:
            text = path.read_bytes()
            if b"anchor_t" in text and _matches_anchors_by_ratio(ast.parse(text)):
                return True
        except (OSError, SyntaxError, ValueError) as error:
            reraise_interruption(error)
            continue
    return False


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
    return _is_yolo(function)


def _on_the_right_gpu(method: str) -> list[Replace | Intercept]:
    target, reason = f"utils.loss:{method}", "an empty batch makes its tensors on cuda:0"
    return [
        Intercept(target, reason, {"'cuda:0'": _device_of_targets}, _names_a_gpu),
        Replace(target, reason, _noting_device, _names_a_gpu),
    ]


def _without_gradients(stock: Callable[..., Any], *args: Any) -> Any:
    if torch.is_grad_enabled():
        report_repair("add_", "the first biases are written in place; did that under no_grad")
    with torch.no_grad():
        return stock(*args)


def _writes_to_a_leaf(function: Any) -> str | None:
    if {"data", "no_grad", "detach"} & set(function.__code__.co_names):
        return "it already writes outside the graph"
    return expect(params="self cf", uses="bias view Parameter")(function) or _is_yolo(function)


def _as_hex(colours: list[Any]) -> list[Any]:
    from matplotlib.colors import to_hex

    if all(isinstance(colour, str) for colour in colours):
        return colours
    report_repair("colours", "matplotlib now gives its colours as numbers; wrote them in hex")
    return [to_hex(colour) for colour in colours]


def _with_hex_colours(target: str, expression: str) -> Intercept:
    return Intercept(
        target, "it reads matplotlib's colours as hex", {expression: _as_hex}, _is_yolo
    )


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
        # These are in YOLOv5 4.0 and earlier.
        Replace(
            "models.yolo:Model._initialize_biases",
            "it writes in place to a weight that needs gradients",
            _without_gradients,
            _writes_to_a_leaf,
        ),
        _with_hex_colours(
            "utils.plots:color_list", "plt.rcParams['axes.prop_cycle'].by_key()['color']"
        ),
        _with_hex_colours("utils.general:plot_images", "prop_cycle.by_key()['color']"),
    ],
    needs=["utils:*"],  # the rest are for faults that only some of them have
)

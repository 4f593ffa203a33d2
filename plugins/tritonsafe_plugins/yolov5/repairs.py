"""What YOLOv5 and YOLOv7 need besides the guard."""

from __future__ import annotations

import threading
from typing import Any, Callable

import torch

from tritonsafe.plugin import report_repair


class _Call(threading.local):
    """The `build_targets` that is running."""

    device: torch.device | None = None
    is_reported = False


_call = _Call()


def noting_device(stock: Callable[..., Any], loss: Any, p: Any, targets: Any, *rest: Any) -> Any:
    _call.device, _call.is_reported = getattr(targets, "device", None), False
    try:
        return stock(loss, p, targets, *rest)
    finally:
        _call.device = None


def device_of_targets(literal: str) -> Any:
    """Where there is a GPU, the stock code works: nothing reads those empty tensors."""
    if _call.device is None or torch.cuda.is_available():
        return literal
    if not _call.is_reported:
        _call.is_reported = True
        report_repair(
            "device", f"nothing matched; made the empty results on {_call.device}, not {literal}"
        )
    return _call.device


def without_gradients(stock: Callable[..., Any], *args: Any) -> Any:
    """The first write is the one that fails, so nothing is written twice."""
    try:
        return stock(*args)
    except RuntimeError as error:
        if "leaf Variable that requires grad" not in str(error):
            raise
        report_repair(
            "add_", "the first biases are written in place; did that under no_grad", error
        )
    with torch.no_grad():
        return stock(*args)


def as_hex(colours: list[Any]) -> list[Any]:
    from matplotlib.colors import to_hex

    if all(isinstance(colour, str) for colour in colours):
        return colours
    report_repair("colours", "matplotlib now gives its colours as numbers; wrote them in hex")
    return [to_hex(colour) for colour in colours]

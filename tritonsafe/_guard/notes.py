"""What to say of the errors that have no right repair. It does not import torch."""

from __future__ import annotations

import re

from tritonsafe._errors import add_note, has_note

NO_OBJECTS = (
    "Probably this batch has no objects, which the code must handle before this line. If every "
    "batch is empty, the labels did not load."
)

NOTHING_TO_JOIN = (
    "there is nothing to join, so no right result. Either this batch has no objects, or none got "
    "this far, as when no anchor fits a tiny or very long box. The code must handle that before "
    "this line. If it happens on every batch, the labels did not load."
)

_TWO_DEVICES = (
    "the operands are on different devices. That is not repaired, because it usually means that a "
    "model, a batch or a newly made tensor was left behind. Move it with `.to(device)` where it is "
    "made."
)

_WEIGHTS_ONLY = (
    "torch.load refused this file, because from torch 2.6 it loads only weights by default, and "
    "the file holds other objects, as YOLO's checkpoints and label caches do. Loading those can "
    "run code, so that is your decision. If you trust every file that this run loads, set "
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1; or pass weights_only=False in this call."
)

ACROSS_DEVICES = re.compile(
    r"[io]n the same device|on the expected device|Expected tensor to have \w+ Device"
)

_BY_MESSAGE = {
    ACROSS_DEVICES: _TWO_DEVICES,
    re.compile(r"Input type \(.*\) and weight type \(.*cuda.*\)"): _TWO_DEVICES,
    re.compile("Weights only load failed"): _WEIGHTS_ONLY,
}


def for_message(message: str) -> str | None:
    """The note for an error that its message alone explains."""
    return next((note for sign, note in _BY_MESSAGE.items() if sign.search(message)), None)


def add_by_message(error: Exception) -> None:
    if not has_note(error) and (note := for_message(str(error))):
        add_note(error, note)

"""What to say of the errors that have no right repair. It does not import torch."""

from __future__ import annotations

import re

from tritonsafe._errors import add_note, has_note
from tritonsafe._reporting.ragged import likely_cause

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

#: Errors that a class id out of range gives. Those that the second adds have other causes too.
BAD_CLASS_ID = re.compile(r"Target -?\d+ is out of bounds|Class values must")
MAYBE_BAD_CLASS_ID = re.compile(f"{BAD_CLASS_ID.pattern}|device-side assert|out of (bounds|range)")

_JOINS_NOTHING = (
    "non-empty (list of Tensors|TensorList)|at least one array to (concatenate|stack)"
    "|no tensor arguments to this function"
)
_IS_EMPTY = (
    r"to have non-zero size|input\.numel\(\) == 0|zero-size array to reduction|of an empty sequence"
    r"|tensor of 0 elements into|array of size 0 into|(dimension|axis) \d+ with size 0\b"
)

_BY_MESSAGE = {
    ACROSS_DEVICES: _TWO_DEVICES,
    re.compile(r"Input type \(.*\) and weight type \(.*cuda.*\)"): _TWO_DEVICES,
    re.compile("Weights only load failed"): _WEIGHTS_ONLY,
}


def for_message(message: str) -> str | None:
    """The note for an error that its message alone explains."""
    return next((note for sign, note in _BY_MESSAGE.items() if sign.search(message)), None)


def for_empty_or_ragged(message: str) -> str | None:
    """What guarded code would have said, as far as the message tells."""
    if found := re.search(r"equal size, but got \[(.*?)] at entry \d+ and \[(.*?)] at", message):
        shapes = [[*map(int, re.findall(r"\d+", shape))] for shape in found.groups()]
        return f"the tensors will not stack. {likely_cause([*map(tuple, shapes)])}"
    if re.search(_JOINS_NOTHING, message):
        return NOTHING_TO_JOIN
    if re.search(_IS_EMPTY, message):
        return f"a tensor or an array is empty. {NO_OBJECTS}"
    return None


def add_by_message(error: Exception) -> None:
    if not has_note(error) and (note := for_message(str(error))):
        add_note(error, note)

"""Naming the images behind a rescue or a label warning. Nothing here runs on an ordinary step."""

from __future__ import annotations

import os
from typing import Any, NamedTuple, Sequence

from tritonsafe._reporting import log
from tritonsafe_kernels.errors import ignoring

#: A process names this many in its log, and each line of its report holds as many.
LIMIT = 20

_named: set[str] = set()


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


class Image(NamedTuple):
    name: str
    boxes: int

    def __str__(self) -> str:
        noun = "box" if self.boxes == 1 else "boxes"
        return f"{printable(self.name)} ({self.boxes:,} {noun})"


def by_id(image_id: Any) -> str:
    """The name of an image that has only an id. That may be a tensor of one element."""
    return f"image_id {image_id.item() if hasattr(image_id, 'item') else image_id}"


def find(boxes: float) -> list[Image]:
    """Those of the running batch that have about that many boxes, the fullest first."""
    for finder in log.image_finders:
        with ignoring(Exception):  # a name is not worth a run
            if found := {str(name): int(count) for name, count in finder(boxes)}:
                return sorted(map(Image._make, found.items()), key=lambda image: -image.boxes)
    return []


def listed(images: Sequence[Image]) -> str:
    """A sentence to put after a message, or nothing."""
    names = ", ".join(map(str, images[:LIMIT]))
    heading = "Images" if len(images) > 1 else "Image"
    return f". {heading}: {names}" if names else ""


def listed_once(images: Sequence[Image]) -> str:
    """The same, without those that the log has had, and none once it has had `LIMIT`."""
    new = [image for image in images if image.name not in _named][: LIMIT - len(_named)]
    _named.update(image.name for image in new)
    if new and len(_named) == LIMIT:
        return f"{listed(new)}. That makes {LIMIT}, so no more are named: see `tritonsafe scan`"
    return listed(new)


if hasattr(os, "register_at_fork"):  # a loader's worker names the image of its own rescue
    os.register_at_fork(after_in_child=_named.clear)

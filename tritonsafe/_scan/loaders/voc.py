"""What mmdet's `XMLDataset` keeps of a well-formed VOC file."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Sequence
from xml.etree.ElementTree import Element

from tritonsafe._scan.findings import DROPPED, FATAL, Cause, Log

FRAMEWORK = ("mmdet",)

_NOT_WHOLE = Cause(FATAL, "a size or a difficulty is not written as a whole number", FRAMEWORK)
_NOT_FINITE = Cause(FATAL, "a coordinate is NaN or infinite", FRAMEWORK)
_NO_NAME = Cause(FATAL, "an object has no name", FRAMEWORK)
_ODD_NAME = Cause(DROPPED, "its name is blank or has spaces around it, so is no class", FRAMEWORK)


def _is_whole(text: str | None) -> bool:
    try:
        int(text or "")
    except ValueError:
        return False
    return True


def load(root: Element, corners: Sequence[float], name: str, path: str, log: Log) -> int:
    """Logs the faults of one image, and returns how many boxes are kept."""
    places: dict[Cause, list[str]] = defaultdict(list)
    size, objects = root.find("size"), root.findall("object")
    if size is not None and not all(_is_whole(size.findtext(s)) for s in ("width", "height")):
        log.add(_NOT_WHOLE, name, path, ["annotation/size"])
    for number, element in enumerate(objects, 1):
        category = element.findtext("name")
        if category is None:
            cause = _NO_NAME
        elif not category or category != category.strip():
            cause = _ODD_NAME
        elif not _is_whole(element.findtext("difficult", "0")):
            cause = _NOT_WHOLE
        elif not all(map(math.isfinite, corners[4 * number - 4 : 4 * number])):
            cause = _NOT_FINITE
        else:
            continue
        places[cause].append(f"annotation/object[{number}]")
    for cause, own in places.items():
        log.add(cause, name, path, own, len(own))
    return len(objects) - len(places[_ODD_NAME])

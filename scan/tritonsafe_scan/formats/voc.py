"""Pascal VOC: an XML file for each image."""

from __future__ import annotations

from array import array
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np

from tritonsafe_scan import console, files
from tritonsafe_scan.errors import NotLabels, Unreadable, expected
from tritonsafe_scan.labels import Labels, Note, numbered, owners

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _parse(path: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(files.read_bytes(path))
    except ElementTree.ParseError as error:
        line, column = error.position
        cause = f"cut short or not XML ({expat.ErrorString(error.code)})"
        raise Unreadable(path, f"line {line}, column {column + 1}", cause) from None
    except (LookupError, ValueError) as error:  # the encoding that it declares
        raise Unreadable(path, "line 1", f"{error}; save the file as UTF-8") from None


def recognises(path: str) -> bool:
    return _parse(path).tag == "annotation"


def _number(path: str, place: str, parent: ElementTree.Element, tag: str) -> float:
    text = parent.findtext(tag)
    try:
        return float(text or "")
    except ValueError:
        cause = "missing" if text is None else expected("a number", text)
        raise Unreadable(path, f"{place}/{tag}", cause) from None


def _size(path: str, root: ElementTree.Element) -> list[float]:
    return [
        _number(path, "annotation", root, side) if root.findtext(side, "").strip() else 0
        for side in ("size/width", "size/height")
    ]


def read(source: str, paths: list[str]) -> Labels:
    kept, others, sizes, counts, names, corners = [], [], [], [], [], array("d")
    with console.progress(source, len(paths), "files") as bar:
        for path in paths:
            bar.update()
            root = _parse(path)
            if root.tag != "annotation":
                others.append(path)
                continue
            objects = root.findall("object")  # their parts, such as hands, are not targets
            for number, element in enumerate(objects, 1):
                place, box = f"annotation/object[{number}]/bndbox", element.find("bndbox")
                if box is None:
                    raise Unreadable(path, place, "missing")
                corners.extend([_number(path, place, box, tag) for tag in _CORNERS])
                names.append(element.findtext("name", "").strip())
            kept.append(path)
            sizes.append(_size(path, root))
            counts.append(len(objects))
    if not kept:
        raise NotLabels(source, "not Pascal VOC labels, whose outer element is <annotation>")

    category, classes = numbered(names)
    folder, short_names = files.shorten(kept)
    skipped = Note("skipped", f"XML files that are not VOC labels: {len(others):,}", others)
    return Labels(
        source=folder,
        names=short_names,
        sizes=np.array(sizes, float),
        image=owners(counts),
        category=category,
        boxes=np.array(corners).reshape(-1, 4),
        classes=classes,
        notes=[skipped] if others else [],
    )

"""Pascal VOC: an XML file for each image."""

from __future__ import annotations

import os
from array import array
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

import numpy as np

from tritonsafe._scan import console, files, images
from tritonsafe._scan.errors import NotLabels, Unreadable, expected
from tritonsafe._scan.findings import Log
from tritonsafe._scan.labels import Labels, Loaded, numbered, owners
from tritonsafe._scan.loaders import image_files
from tritonsafe._scan.loaders import voc as loader

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_MOST_BYTES = 2**27


def _outer_tag(head: bytes) -> str:
    """From a file's start alone, or ""."""
    parser: ElementTree.XMLPullParser[Element] = ElementTree.XMLPullParser(["start"])
    try:
        parser.feed(head)
        return next(
            (event[-1].tag for event in parser.read_events() if isinstance(event[-1], Element)), ""
        )
    except (ElementTree.ParseError, LookupError, ValueError):
        return ""


def recognises(path: str) -> bool:
    tag = _outer_tag(head := files.head(path))
    return tag == "annotation" or (not tag and b"<annotation>" in head)


def _parse(path: str) -> Element | None:
    """None for a file that holds something else."""
    if os.path.isfile(path) and os.path.getsize(path) > files.HEAD and not recognises(path):
        return None
    try:
        root = ElementTree.fromstring(files.read_bytes(path, _MOST_BYTES))
    except ElementTree.ParseError as error:
        line, column = error.position
        cause = f"cut short or not XML ({expat.ErrorString(error.code)})"
        raise Unreadable(path, f"line {line}, column {column + 1}", cause) from None
    except (LookupError, ValueError) as error:  # the encoding that it declares
        raise Unreadable(path, "line 1", f"{error}; save the file as UTF-8") from None
    return root if root.tag == "annotation" else None


def _number(path: str, place: str, parent: Element, tag: str) -> float:
    text = parent.findtext(tag)
    try:
        return float(text or "")
    except ValueError:
        cause = "missing" if text is None else expected("a number", text)
        raise Unreadable(path, f"{place}/{tag}", cause) from None


def _size(path: str, root: Element) -> list[float]:
    return [
        _number(path, "annotation", root, side) if root.findtext(side, "").strip() else 0
        for side in ("size/width", "size/height")
    ]


def _box(path: str, number: int, element: Element) -> list[float]:
    place, box = f"annotation/object[{number}]/bndbox", element.find("bndbox")
    if box is None:
        raise Unreadable(path, place, "missing")
    return [_number(path, place, box, tag) for tag in _CORNERS]


def _check_images(
    folder: str, paths: list[str], names: list[str], sizes: np.ndarray, log: Log
) -> np.ndarray | None:
    """Returns the files' sizes, if they are found: with the labels, or in a folder beside them."""
    above = os.path.dirname(folder)
    stems = [files.stem(path[len(folder) :]) for path in paths]
    for place in (os.path.join(above, "JPEGImages"), folder, os.path.join(above, "images")):
        inner = {place + os.path.dirname(stem).rstrip(os.sep) for stem in stems}
        listed = (path for each in inner for path in files.listing(each, Log())[1])
        found = files.ending(listed, *images.SUFFIXES)
        by_stem = {files.stem(path[len(place) :]): path for path in found}
        if not by_stem.keys().isdisjoint(stems):
            # In VOC's own layout mmdet tries no other suffix.
            known = {} if place.endswith("JPEGImages") else by_stem
            sought = [known.get(stem, f"{place}{stem}.jpg") for stem in stems]
            return image_files.check(names, sought, sizes, "mmdet", log)
    return None


def read(source: str, paths: list[str], log: Log) -> Labels:
    """`source` is the folder of all labels, of which `paths` may be a part."""
    folder, short_names = files.shorten(paths)
    kept, others, sizes, counts, corners = {}, [], [], [], array("d")
    categories: list[str] = []
    loaded = 0
    with console.progress(source, len(paths), "files") as bar:
        for path, name in zip(paths, short_names):
            bar.update()
            root, size, errors, before = None, [0.0, 0.0], [], len(categories)
            try:
                if (root := _parse(path)) is None:
                    others.append(path)
                    continue
                size = _size(path, root)
            except Unreadable as error:
                errors.append(error)
            # The objects' parts, such as hands, are not targets.
            for number, element in enumerate([] if root is None else root.findall("object"), 1):
                try:
                    corners.extend(_box(path, number, element))
                except Unreadable as error:
                    errors.append(error.with_traceback(None))
                else:
                    categories.append(element.findtext("name", "").strip())
            log.malformed(name, errors, loader.FRAMEWORK)
            count = len(categories) - before
            if errors or root is None:
                loaded += count
            else:
                loaded += loader.load(root, corners[4 * before :], name, path, log)
            kept[name] = path
            sizes.append(size)
            counts.append(count)
    if not kept:
        raise NotLabels(source, "not Pascal VOC labels, whose outer element is <annotation>")

    log.note("skipped", "XML files that are not VOC labels", others)
    category, classes = numbered(categories)
    frames, home = np.array(sizes, float), source if os.path.isdir(source) else folder
    file_sizes = _check_images(home, list(kept.values()), list(kept), frames, log)
    return Labels(
        source=folder,
        names=list(kept),
        sizes=frames,
        image=owners(counts),
        category=category,
        boxes=np.array(corners).reshape(-1, 4),
        classes=classes,
        log=log,
        has_images=file_sizes is not None,
        file_sizes=np.zeros_like(frames) if file_sizes is None else file_sizes,
        loaded=[Loaded(loader.FRAMEWORK[0], len(kept), loaded)],
    )

"""COCO JSON."""

from __future__ import annotations

import contextlib
import gc
import json
from itertools import chain, repeat
from typing import Any, Callable, Iterator, NamedTuple, TypeVar

import numpy as np

from tritonsafe_scan import console, files
from tritonsafe_scan.errors import NotLabels, Unreadable, expected
from tritonsafe_scan.labels import Labels, Note, numbered

T = TypeVar("T")


class _Table(NamedTuple):
    """One of the file's lists of objects."""

    path: str
    name: str
    records: list[dict[str, Any]]

    def column(self, key: str, convert: Callable[[list[Any]], T], wanted: str) -> T:
        """Converts all values at once, and one by one only to find the place of a fault."""
        values = [record.get(key) for record in self.records]
        try:
            return convert(values)
        except (TypeError, ValueError, OverflowError):
            for index, value in enumerate(values):
                try:
                    convert([value])
                except (TypeError, ValueError, OverflowError):
                    cause = expected(wanted, value) if key in self.records[index] else "missing"
                    raise Unreadable(self.path, f"{self.name}[{index}].{key}", cause) from None
            raise


def _table(path: str, document: dict[str, Any], name: str) -> _Table:
    records = document.get(name, [])
    if not isinstance(records, list):
        raise Unreadable(path, name, expected("a list", records))
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise Unreadable(path, f"{name}[{index}]", expected("an object", record))
    return _Table(path, name, records)


def _ids(values: list[Any]) -> list[str]:
    """So that 7, 7.0 and "7" are one id."""
    types = set(map(type, values))
    if not types <= {int, float, str}:
        raise TypeError
    if float in types:
        values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    return list(map(str, values))


def _optional_ids(values: list[Any]) -> list[str]:
    return _ids(["" if value is None else value for value in values])


def _numbers(values: list[Any]) -> np.ndarray:
    """A null is NaN, which is how JavaScript and pandas write one."""
    numbers = np.array(values, float)
    if numbers.ndim != 1:
        raise TypeError
    return numbers


def _corners(values: list[Any]) -> np.ndarray:
    if not (set(map(type, values)) <= {list} and set(map(len, values)) <= {4}):
        raise TypeError
    boxes = _numbers(list(chain.from_iterable(values))).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def _parse(path: str) -> Any:
    data = files.read_bytes(path)
    with console.progress(path, data.count(b'"bbox"'), "boxes") as bar:

        def slim(record: dict[str, Any]) -> dict[str, Any]:
            if "bbox" in record:
                record.pop("segmentation", None)  # most of the memory
                bar.update()
            return record

        try:
            return json.loads(data, object_hook=slim)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise Unreadable(path, place, f"cut short or not JSON ({error.msg})") from None
        except UnicodeDecodeError as error:
            raise files.undecodable(path, error) from None
        except RecursionError:
            raise Unreadable(path, "nested too deeply") from None
        except ValueError as error:  # an integer of thousands of digits
            raise Unreadable(path, str(error)) from None


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would search millions of new objects for cycles, and JSON has none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def read(path: str) -> Labels:
    document = _parse(path)
    if not (isinstance(document, dict) and {"images", "annotations"} <= document.keys()):
        raise NotLabels(path, 'not COCO labels, which are an object of "images" and "annotations"')
    images, annotations = _table(path, document, "images"), _table(path, document, "annotations")
    if annotations.records and not any("bbox" in record for record in annotations.records):
        raise NotLabels(path, 'no annotation has a "bbox"')

    an_id = "a number or a string"
    ids = images.column("id", _ids, an_id)
    file_names = images.column("file_name", _optional_ids, "a string")
    names = [name or f"id {key}" for name, key in zip(file_names, ids)]
    sizes = np.column_stack([images.column(k, _numbers, "a number") for k in ("width", "height")])
    last = {key: index for index, key in enumerate(ids)}  # the one that pycocotools keeps
    kept = list(last.values())

    image_ids = annotations.column("image_id", _ids, an_id)
    position = {key: index for index, key in enumerate(last)}
    image = np.fromiter(map(position.get, image_ids, repeat(-1)), np.int64, len(image_ids))
    category, classes = numbered(annotations.column("category_id", _optional_ids, an_id))
    boxes = annotations.column("bbox", _corners, "[x, y, width, height]")
    is_crowd = annotations.column("iscrowd", _numbers, "0 or 1") > 0

    notes = []
    if hidden := [names[index] for index, key in enumerate(ids) if last[key] != index]:
        text = "Images left out because a later one has the same id, and takes their boxes"
        notes.append(Note("repeated_id", f"{text}: {len(hidden):,}", hidden))
    if strays := [f"id {image_ids[index]}" for index in np.flatnonzero(image < 0)]:
        text = "Annotations left out because no image has their image_id"
        notes.append(Note("no_image", f"{text}: {len(strays):,}", list(dict.fromkeys(strays))))
    if crowds := int(is_crowd.sum()):
        text = "Regions marked iscrowd, left out because trainers assign no anchor to them"
        notes.append(Note("iscrowd", f"{text}: {crowds:,}"))

    is_used = (image >= 0) & ~is_crowd
    return Labels(
        source=path,
        names=[names[index] for index in kept],
        sizes=sizes[kept],
        image=image[is_used],
        category=category[is_used],
        boxes=boxes[is_used],
        classes=max(classes, len(_table(path, document, "categories").records)),
        notes=notes,
    )

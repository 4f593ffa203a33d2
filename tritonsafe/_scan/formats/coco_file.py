"""Reading a COCO file's lists as columns."""

from __future__ import annotations

import json
import os
import re
from typing import Any, Callable, TypeVar

from tritonsafe._scan import console, files
from tritonsafe._scan.errors import NotLabels, Unreadable, expected

T = TypeVar("T")

#: What takes the place of an annotation's `segmentation`, which is most of the memory.
NO_MASK, MASK, BAD_POLYGON = None, 1, 2

_MOST_BYTES = 2**34
_A_KEY = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_A_NAME = re.compile(r"annot|instances|label|coco|^(train|val|valid|test)\d*\.", re.IGNORECASE)
_BAD_VALUE = (TypeError, ValueError, OverflowError)


def recognises(path: str) -> bool:
    """By its start, or if that tells nothing by its name. So other files are not read whole."""
    text = files.head(path, 2**20).replace(b"\0", b"")  # as in UTF-16
    is_named = bool(_A_NAME.search(os.path.basename(path))) and os.path.exists(path)
    return bool(_A_KEY.search(text)) or (is_named and len(text) < 2**20)


class Table:
    """One of the file's lists of objects."""

    def __init__(self, path: str, document: dict[str, Any], name: str) -> None:
        self.path, self.name, self.records = path, name, document.get(name, [])
        #: The first error of each record that has one.
        self.errors: dict[int, Unreadable] = {}
        if not isinstance(self.records, list):
            raise Unreadable(path, name, expected("a list", self.records))
        for index, record in enumerate(self.records):
            if not isinstance(record, dict):
                self._error(index, "", expected("an object", record))
                self.records[index] = {}

    def _error(self, index: int, key: str, cause: str) -> None:
        self.errors.setdefault(index, Unreadable(self.path, f"{self.name}[{index}]{key}", cause))

    def raw(self, key: str) -> list[Any]:
        return [record.get(key) for record in self.records]

    def column(self, key: str, convert: Callable[[list[Any]], T], wanted: str, blank: Any) -> T:
        """Converts all values at once, and one by one only to find those that become `blank`."""
        values = self.raw(key)
        try:
            return convert(values)
        except _BAD_VALUE:
            for index, value in enumerate(values):
                try:
                    convert([value])
                except _BAD_VALUE:
                    cause = expected(wanted, value) if key in self.records[index] else "missing"
                    self._error(index, f".{key}", cause)
                    values[index] = blank
            return convert(values)


def _mask(value: Any) -> int | None:
    if not (value and isinstance(value, list)):
        return MASK if value else NO_MASK
    is_polygon = (isinstance(x, list) and len(x) >= 6 and len(x) % 2 == 0 for x in value)
    return MASK if any(is_polygon) else BAD_POLYGON


def _parse(path: str) -> Any:
    data = files.read_bytes(path, _MOST_BYTES)
    with console.progress(path, data.count(b'"bbox"'), "boxes") as bar:

        def slim(record: dict[str, Any]) -> dict[str, Any]:
            if "bbox" in record:
                if "segmentation" in record:
                    record["segmentation"] = _mask(record["segmentation"])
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
            raise Unreadable(path, "nested too deeply for Python's JSON parser") from None
        except ValueError as error:  # an integer of thousands of digits
            raise Unreadable(path, str(error)) from None


def read(path: str) -> tuple[Table, Table, Table]:
    """The images, the annotations and the categories."""
    try:
        document = _parse(path)
    except MemoryError:
        raise Unreadable(path, "does not fit in the memory that is free") from None
    if not (isinstance(document, dict) and {"images", "annotations"} <= document.keys()):
        raise NotLabels(path, 'not COCO labels, which are an object of "images" and "annotations"')
    images, annotations = Table(path, document, "images"), Table(path, document, "annotations")
    if annotations.records and not any("bbox" in record for record in annotations.records):
        raise NotLabels(path, 'no annotation has a "bbox"')
    return images, annotations, Table(path, document, "categories")

"""The yaml that names a YOLO data set's splits. Its `download` is never run."""

from __future__ import annotations

import os
import re
from typing import Any, Iterator

from tritonsafe._scan import files
from tritonsafe._scan.errors import NotLabels, Unreadable, expected
from tritonsafe._scan.findings import FATAL, Cause, Log, Note
from tritonsafe._scan.formats import yaml_file, yolo, yolo_layout, yolo_paths
from tritonsafe._scan.formats.yolo_layout import Pair
from tritonsafe._scan.formats.yolo_rows import Schema
from tritonsafe._scan.labels import Labels
from tritonsafe._scan.loaders.ultralytics import FRAMEWORK

_SPLITS = ("train", "val", "valid", "validation", "test")
_A_SPLIT = re.compile(rb"""\b(train|val|valid|validation|test)["']?\s*:""")
_CLASSES = re.compile(rb"^(names|nc)\s*:", re.MULTILINE)


def recognises(path: str) -> bool:
    """Raises if it is malformed, and looks like a data set's."""
    text = files.head(path, yaml_file.MOST_BYTES).replace(b"\0", b"")  # as in UTF-16
    if not _A_SPLIT.search(text):
        return False
    try:
        data = yaml_file.read(path)
    except Unreadable:
        if _CLASSES.search(text) or os.path.basename(path).lower().startswith("data"):
            raise
        return False
    return isinstance(data, dict) and any(isinstance(data.get(k), (str, list)) for k in _SPLITS)


def _whole(path: str, key: str, value: Any) -> int:
    try:
        if 0 < float(value) < 1e9 and float(value).is_integer():
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise Unreadable(path, key, expected("a positive whole number", value))


def _classes(path: str, data: dict[Any, Any]) -> int:
    if isinstance(names := data.get("names"), (list, dict)) and names:
        return len(names)
    if names and not isinstance(names, str):  # a string is the name of a file of them
        raise Unreadable(path, "names", expected("a list or a mapping", names))
    return 0 if data.get("nc") is None else _whole(path, "nc", data["nc"])


def _keypoints(path: str, data: dict[Any, Any]) -> tuple[int, int]:
    if (shape := data.get("kpt_shape")) is None:
        return 0, 0
    if not (isinstance(shape, list) and len(shape) == 2):
        raise Unreadable(path, "kpt_shape", expected("[keypoints, 2 or 3]", shape))
    count, each = (_whole(path, f"kpt_shape[{n}]", value) for n, value in enumerate(shape))
    if count * each > 10**6:
        raise Unreadable(path, "kpt_shape", expected("at most a million values", shape))
    return count, each


def _path(path: str, key: str, value: Any) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise Unreadable(path, key, expected("a path", value))
    return value


def _objections(data: dict[Any, Any], classes: int) -> Iterator[tuple[str, str]]:
    """The keys for which ultralytics refuses the yaml, with the reasons."""
    if not data.get("train"):
        yield "train", "the key is missing or empty"
    if not (data.get("val") or data.get("validation")):
        yield "val", "the key is missing or empty"
    names, count = data.get("names"), data.get("nc")
    if not classes or isinstance(names, str):
        yield "names", "the classes are not listed"
    elif names and count is not None and str(count).partition(".")[0] != str(classes):
        yield "nc", f"it is not the number of names, {classes:,}"
    elif isinstance(names, dict) and set(map(str, names)) != set(map(str, range(classes))):
        yield "names", f"the classes are not numbered 0 to {classes - 1:,}"


class Yaml:
    """`home` is the folder that is searched when a path leads nowhere."""

    def __init__(self, path: str, home: str) -> None:
        self.path, self.data = path, yaml_file.read(path)
        if not (isinstance(self.data, dict) and any(self.data.get(key) for key in _SPLITS)):
            raise NotLabels(path, "not a YOLO data set's yaml, which has train, val or test")
        root = _path(path, "path", self.data.get("path") or "")
        self.paths = yolo_paths.Paths(path, root, home)
        self.schema = Schema(_classes(path, self.data), *_keypoints(path, self.data))
        #: The label files of its splits, and whether a split that training needs was not found.
        self.used: set[str] = set()
        self.is_incomplete = False

    def _stops(self, key: str, reason: str, log: Log) -> None:
        log.add(Cause(FATAL, reason, FRAMEWORK), os.path.basename(self.path), self.path, [key])

    def _entry(self, key: str, value: Any, log: Log) -> list[Pair]:
        written = _path(self.path, key, value)
        place = sought = self.paths.as_loaded(written, is_listed=key.endswith("]"))
        is_needed = not key.startswith("test")
        if not yolo_paths.is_there(place):
            absent = Unreadable(self.path, key, f"found nothing at {sought}")
            nearby = self.paths.nearby(written)
            if not (place := nearby or self.paths.search(written)):
                raise absent
            text = f"Training will not find these labels. Set {key} in the yaml to {place}"
            log.notes.append(Note("stale_path", text))
            if is_needed:
                self._stops(key, absent.args[-1], log)
                log.errors += [] if nearby else [absent]
        if os.path.isfile(place):
            pairs = yolo_layout.of_list(place, log, self.paths.search)
        else:
            pairs = yolo_layout.of_folders(place, yolo_layout.labels_for(place), log)
        if not pairs:
            raise Unreadable(self.path, key, f"{place} has no images or labels")
        return pairs

    def _split(self, key: str, whole: Log) -> Labels | None:
        value, log, pairs = self.data[key], Log(), []
        is_list = isinstance(value, list)
        entries = {f"{key}[{n}]": x for n, x in enumerate(value)} if is_list else {key: value}
        for place, entry in entries.items():
            try:
                pairs += self._entry(place, entry, log)
            except Unreadable as error:
                if key == "test" and self.used:  # training does without that one
                    text = f"The test split was left out: {error.args[-1]}"
                    whole.notes.append(Note("skipped", text))
                    return None
                self.is_incomplete = True
                self._stops(place, error.args[-1], log)
                log.errors.append(error)
        if not pairs:
            whole.errors += log.errors
            return None
        self.used.update(pair.label for pair in pairs)
        return yolo.read(key, pairs, self.schema, log)

    def read(self, whole: Log) -> dict[str, Labels]:
        keys = [key for key in _SPLITS if self.data.get(key) not in (None, "", [], "None", False)]
        splits = {key: labels for key in keys if (labels := self._split(key, whole))}
        for labels in list(splits.values())[:1]:
            for key, reason in _objections(self.data, self.schema.classes):
                self._stops(key, reason, labels.log)
        return splits

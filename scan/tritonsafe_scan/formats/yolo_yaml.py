"""The yaml that names a YOLO data set's splits. Its `download` is never run."""

from __future__ import annotations

import os
from typing import Any

import yaml

from tritonsafe_scan import files
from tritonsafe_scan.errors import Missing, NotLabels, Unreadable, expected
from tritonsafe_scan.formats import yolo, yolo_layout
from tritonsafe_scan.formats.yolo_layout import Pairs
from tritonsafe_scan.labels import Labels, Note

_SPLITS = ("train", "val", "valid", "validation", "test")


def _parse(path: str) -> Any:
    text = files.read_text(path).replace("\t", " ")  # PyYAML refuses tabs that libyaml takes
    try:
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = [f"line {mark.line + 1}, column {mark.column + 1}"] if mark else []
        raise Unreadable(path, *place, f"cut short or not plain YAML ({error.problem})") from None
    except RecursionError:
        raise Unreadable(path, "nested too deeply") from None
    except Exception as error:  # its constructors let through whatever int() or date() raises
        raise Unreadable(path, f"not YAML ({' '.join(str(error).split())})") from None


def recognises(path: str) -> bool:
    data = _parse(path)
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


def _keypoint_values(path: str, data: dict[Any, Any]) -> int:
    if (shape := data.get("kpt_shape")) is None:
        return 0
    if not (isinstance(shape, list) and len(shape) == 2):
        raise Unreadable(path, "kpt_shape", expected("[keypoints, 2 or 3]", shape))
    return _whole(path, "kpt_shape[0]", shape[0]) * _whole(path, "kpt_shape[1]", shape[1])


def _path(path: str, key: str, value: Any) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise Unreadable(path, key, expected("a path", value))
    return value.replace("\\", "/")


def _roots(path: str, data: dict[Any, Any]) -> list[str]:
    """Where `path:` may lead. The last is for a data set that has moved along with its yaml."""
    here = os.path.dirname(path)
    root = _path(path, "path", data.get("path") or "")
    bases = (here, os.curdir, "datasets") if root else ()
    return [*(os.path.join(base, root) for base in bases), here]


def _entry(path: str, key: str, written: str, roots: list[str]) -> Pairs:
    # Roboflow writes ../train/images for a folder that lies beside the yaml.
    spellings = [written, written[3:]] if written.startswith("../") else [written]
    places = [os.path.abspath(os.path.join(root, s)) for root in roots for s in spellings]
    for place in places:
        if os.path.isfile(place):
            pairs = yolo_layout.of_list(place)
        elif yolo_layout.exists(place):
            pairs = yolo_layout.of_folders(place, yolo_layout.labels_for(place))
        else:
            continue
        if not pairs.images:
            raise Missing(path, key, f"{place} has no images or labels")
        return pairs
    raise Missing(path, key, f"found nothing at {' or '.join(dict.fromkeys(places))}")


def _split(path: str, key: str, value: Any, roots: list[str]) -> Pairs:
    entries = {key: value}
    if isinstance(value, list):
        entries = {f"{key}[{index}]": entry for index, entry in enumerate(value)}
    pairs = Pairs([], [], [])
    for place, entry in entries.items():
        for whole, part in zip(pairs, _entry(path, place, _path(path, place, entry), roots)):
            whole.extend(part)
    return pairs


def read(path: str) -> tuple[dict[str, Labels], list[Note]]:
    data = _parse(path)
    if not (isinstance(data, dict) and any(data.get(key) for key in _SPLITS)):
        raise NotLabels(path, "not a YOLO data set's yaml, which has train, val or test")
    roots, classes = _roots(path, data), _classes(path, data)
    keypoint_values = _keypoint_values(path, data)
    splits: dict[str, Labels] = {}
    notes = []
    for key in filter(data.get, _SPLITS):
        try:
            pairs = _split(path, key, data[key], roots)
        except Missing as error:
            if key != "test" or not splits:  # training does without that one
                raise
            notes.append(Note("skipped", f"The test split was left out: {error.args[-1]}"))
        else:
            splits[key] = yolo.read(key, pairs, classes, keypoint_values)
    return splits, notes

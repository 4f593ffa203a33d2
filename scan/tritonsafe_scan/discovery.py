"""Finding the labels at a path, and telling their format."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple, Sequence

from tritonsafe_scan import files
from tritonsafe_scan.errors import NotLabels, Unreadable
from tritonsafe_scan.formats import coco, dota, voc, yolo, yolo_layout, yolo_yaml
from tritonsafe_scan.labels import Labels, Note

FORMATS = ("coco", "yolo", "voc", "dota")
_YAML = (".yaml", ".yml")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)", re.IGNORECASE)
#: What the COCO download has beside instances_*.json, for other tasks on the same images.
_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")


class DataSet(NamedTuple):
    format: str
    splits: dict[str, Labels]
    notes: list[Note]


class _Survey:
    """What lies under a folder. Formats that are not `wanted` are passed over."""

    def __init__(self, root: str, wanted: Sequence[str]) -> None:
        self.yamls: list[str] = []
        self.coco: dict[str, Labels] = {}
        self.skipped: list[str] = []
        self.folders: dict[str, list[str]] = {"voc": [], "dota": [], "yolo": [], "images": []}
        for folder, inner, paths in files.walk(root):
            yamls = files.ending(paths, *_YAML) if "yolo" in wanted else []
            if yamls := list(filter(yolo_yaml.recognises, yamls)):
                self.yamls += yamls
                inner.clear()  # the yaml says what of this is the data set
                continue
            if "coco" in wanted:
                self._add_json(files.ending(paths, ".json"))
            if "voc" in wanted and any(map(voc.recognises, files.ending(paths, ".xml"))):
                self.folders["voc"].append(folder)
            if (kind := _text_format(folder, files.label_texts(paths))) in wanted:
                self.folders[kind].append(folder)
            if files.ending(paths, *files.IMAGES):
                self.folders["images"].append(folder)

    def _add_json(self, paths: list[str]) -> None:
        has_instances = any(os.path.basename(path).startswith("instances_") for path in paths)
        for path in paths:
            if not (has_instances and os.path.basename(path).startswith(_OTHER_TASKS)):
                with contextlib.suppress(NotLabels):
                    self.coco[path] = coco.read(path)
            if path not in self.coco:
                self.skipped.append(path)


def _text_format(folder: str, paths: list[str]) -> str:
    """By the first row that looks like a label. Failing that, by the folder's name."""
    if paths and os.path.basename(folder).lower().startswith("labeltxt"):
        return "dota"  # where classes are numbers, its rows look like YOLO's
    for path in paths:
        with contextlib.suppress(Unreadable):  # if it is a label file, its reader will say so
            _, words = next(files.rows(path), (0, [""]))
            if dota.recognises(words):
                return "dota"
            if yolo.recognises(words):
                return "yolo"
    is_in_labels = "labels" in [part.lower() for part in Path(folder).parts[-2:]]
    return "yolo" if paths and is_in_labels else ""


def _split_folders(root: str, folders: list[str], home: str) -> list[str]:
    """Joins folders such as `labels/train/a` and `labels/train/b`, where `home` is `labels`."""
    named, others = set(), []
    for folder in folders:
        parts = Path(folder).relative_to(root).parts
        depth = max((n for n, part in enumerate(parts, 1) if part.lower() == home), default=0)
        depth = next((n + 1 for n in range(depth, len(parts)) if _SPLIT.search(parts[n])), depth)
        if depth:
            named.add(os.path.join(root, *parts[:depth]))
        else:
            others.append(folder)
    if others:
        named.add(os.path.commonpath(others))
    return sorted(path for path in named if not named & set(map(str, Path(path).parents)))


def _read_split(kind: str, folder: str) -> Labels:
    if kind == "voc":
        return voc.read(folder, files.ending(files.under(folder), ".xml"))
    if kind == "dota":
        return dota.read(folder, files.label_texts(files.listing(folder)[1]))
    return yolo.read(folder, yolo_layout.of_folders(yolo_layout.images_for(folder), folder))


def _by_name(root: str, splits: dict[str, Labels]) -> dict[str, Labels]:
    """Named by their paths from `root`, in the order train, val, test."""

    def rank(name: str) -> tuple[int, str]:
        found = _SPLIT.findall(name.lower())
        return ("train", "val", "test").index(found[-1]) if found else 0, name

    named = {
        os.path.basename(root) if path == root else os.path.relpath(path, root): labels
        for path, labels in splits.items()
    }
    return {name: named[name] for name in sorted(named, key=rank)}


def _read_folder(root: str, wanted: Sequence[str]) -> DataSet:
    survey = _Survey(root, wanted)
    places = {
        "coco": list(survey.coco),
        "voc": _split_folders(root, survey.folders["voc"], "annotations"),
        "dota": survey.folders["dota"],
        "yolo": _split_folders(root, survey.folders["yolo"], "labels"),
    }
    found = [(kind, paths) for kind, paths in places.items() if paths]
    found += [("yolo", [path]) for path in survey.yamls]
    if len(found) > 1:
        choices = ", ".join(f"{path} ({kind})" for kind, paths in found for path in paths)
        advice = "choose with --format, or pass" if len(dict(found)) > 1 else "pass"
        raise Unreadable(root, f"holds more than one set of labels; {advice} one of these", choices)
    if not found:
        if (labels := yolo_layout.labels_for(root)) != root and os.path.isdir(labels):
            return _read_folder(labels, wanted)
        raise Unreadable(root, f"found no {' or '.join(map(str.upper, wanted))} labels")
    if survey.yamls:
        return _read_file(survey.yamls[0])

    kind, paths = found[0]
    splits = survey.coco or {path: _read_split(kind, path) for path in paths}
    what, skipped = "JSON files of other tasks, or with no boxes", survey.skipped
    if kind == "yolo":
        homes = list(map(yolo_layout.images_for, paths))
        what = "Folders of images with no labels"
        skipped = [
            f for f in survey.folders["images"] if not any(files.is_within(f, h) for h in homes)
        ]
    names = [os.path.relpath(path, root) for path in skipped]
    notes = [Note("skipped", f"{what}, left out: {len(names):,}", names)] if names else []
    return DataSet(kind, _by_name(root, splits), notes)


def _read_file(path: str) -> DataSet:
    folder, name = os.path.split(path)
    suffix = os.path.splitext(name)[1].lower()
    if suffix in _YAML:
        return DataSet("yolo", *yolo_yaml.read(path))
    if suffix == ".json":
        return DataSet("coco", {name: coco.read(path)}, [])
    if suffix == ".xml":
        return DataSet("voc", {name: voc.read(path, [path])}, [])
    if suffix != ".txt":
        raise Unreadable(path, "expected a folder, or a .json, .yaml, .xml or .txt file")
    if _text_format(folder, [path]) == "dota":
        return DataSet("dota", {name: dota.read(path, [path])}, [])
    _, words = next(files.rows(path), (0, [""]))
    is_list = words[-1].lower().endswith(files.IMAGES)
    pairs = yolo_layout.of_list(path) if is_list else yolo_layout.Pairs([path], [path], [])
    return DataSet("yolo", {name: yolo.read(path, pairs)}, [])


def read(path: str, only: str | None = None) -> DataSet:
    """`only` is one of `FORMATS`, for a folder that holds several."""
    try:
        os.stat(path)
    except OSError as error:
        raise Unreadable(path, str(error.strerror)) from None
    path = os.path.abspath(path)
    if os.path.isdir(path):
        return _read_folder(path, [only] if only else FORMATS)
    data = _read_file(path)
    if only and only != data.format:
        raise Unreadable(path, f"holds {data.format.upper()} labels, but --format is {only}")
    return data

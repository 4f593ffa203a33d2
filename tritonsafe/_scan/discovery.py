"""Finding the labels at a path, and telling their format."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable, NamedTuple, Sequence

from tritonsafe._scan import files, images
from tritonsafe._scan.errors import NotLabels, Unreadable
from tritonsafe._scan.findings import Log
from tritonsafe._scan.formats import (
    coco,
    coco_file,
    dota,
    voc,
    voc_sets,
    yolo,
    yolo_layout,
    yolo_rows,
    yolo_yaml,
)
from tritonsafe._scan.labels import Labels, use_of

FORMATS = ("coco", "yolo", "voc", "dota")
_YAML = (".yaml", ".yml")
#: What the COCO download has beside instances_*.json, for other tasks on the same images.
_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")


class DataSet(NamedTuple):
    format: str
    splits: dict[str, Labels]
    #: What belongs to no split.
    log: Log


class _Survey:
    """What lies under a folder. Formats that are not `wanted` are passed over."""

    def __init__(
        self, root: str, wanted: Sequence[str], log: Log, heeds_yamls: bool = True
    ) -> None:
        self.root, self.log = root, log
        self.yamls: list[str] = []
        self.coco: dict[str, Labels] = {}
        self.skipped: list[str] = []
        self.folders: dict[str, list[str]] = {"voc": [], "dota": [], "yolo": [], "images": []}
        for folder, inner, paths in files.walk(root, log):
            yamls = files.ending(paths, *_YAML) if heeds_yamls and "yolo" in wanted else []
            if yamls := list(filter(self._is_data_yaml, yamls)):
                self.yamls += yamls
                inner.clear()  # the yaml says what of this is the data set
                continue
            if "coco" in wanted:
                self._add_json(files.ending(paths, ".json"))
            if "voc" in wanted and any(map(voc.recognises, files.ending(paths, ".xml"))):
                self.folders["voc"].append(folder)
            if (kind := _text_format(folder, files.label_texts(paths))) in wanted:
                self.folders[kind].append(folder)
            if files.ending(paths, *images.SUFFIXES):
                self.folders["images"].append(folder)

    def _is_data_yaml(self, path: str) -> bool:
        try:
            return yolo_yaml.recognises(path)
        except Unreadable as error:
            self.log.errors.append(error)
            return False

    def _add_json(self, paths: list[str]) -> None:
        has_instances = any(os.path.basename(path).startswith("instances_") for path in paths)
        for path in paths:
            is_other = has_instances and os.path.basename(path).startswith(_OTHER_TASKS)
            try:
                if is_other or not coco_file.recognises(path):
                    raise NotLabels
                self.coco[path] = coco.read(path)
            except NotLabels:
                self.skipped.append(path)
            except Unreadable as error:
                self.log.errors.append(error)

    def places(self) -> dict[str, list[str]]:
        """For each format that was found, its splits' files or folders."""
        places = {
            "coco": list(self.coco),
            "voc": _split_folders(self.root, self.folders["voc"], "annotations"),
            "dota": self.folders["dota"],
            "yolo": _split_folders(self.root, self.folders["yolo"], "labels"),
        }
        return {kind: paths for kind, paths in places.items() if paths}

    def note_skipped(self, what: str, paths: Iterable[str]) -> None:
        self.log.note(
            "skipped", f"{what}, left out", [os.path.relpath(p, self.root) for p in paths]
        )


def _text_format(folder: str, paths: list[str]) -> str:
    """By the first row that looks like a label. Failing that, by the folder's name."""
    if paths and dota.is_its_folder(folder):
        return "dota"  # where classes are numbers, its rows look like YOLO's
    for words in map(files.first_row, paths):
        if dota.recognises(words):
            return "dota"
        if yolo_rows.recognises(words):
            return "yolo"
    return "yolo" if paths and yolo_layout.is_its_folder(folder) else ""


def _split_folders(root: str, folders: list[str], home: str) -> list[str]:
    """Joins folders such as `labels/train/a` and `labels/train/b`, where `home` is `labels`."""
    named, others = set(), []
    for folder in folders:
        parts = Path(folder).relative_to(root).parts
        depth = max((n for n, part in enumerate(parts, 1) if part.lower() == home), default=0)
        depth = next((n + 1 for n in range(depth, len(parts)) if use_of(parts[n])), depth)
        if depth:
            named.add(os.path.join(root, *parts[:depth]))
        else:
            others.append(folder)
    if others:
        named.add(os.path.commonpath(others))
    return sorted(path for path in named if not named & set(map(str, Path(path).parents)))


def _read_yolo(folders: list[str], schema: yolo_rows.Schema) -> dict[str, Labels]:
    splits = {}
    for folder in folders:
        log = Log()
        if pairs := yolo_layout.of_folders(yolo_layout.images_for(folder), folder, log):
            splits[folder] = yolo.read(folder, pairs, schema, log)
    return splits


def _read_dota(folder: str) -> Labels:
    log = Log()
    return dota.read(folder, files.ending(files.listing(folder, log)[1], ".txt"), log)


def _by_name(root: str, splits: dict[str, Labels]) -> dict[str, Labels]:
    """Named by their paths from `root`, in the order train, val, test. VOC's unlisted are last."""

    def rank(name: str) -> tuple[bool, int, str]:
        is_unlisted = any(note.kind == "unlisted" for note in named[name].log.notes)
        return is_unlisted, ("train", "val", "test").index(use_of(name) or "train"), name

    named = {
        os.path.basename(root) if path == root else os.path.relpath(path, root): labels
        for path, labels in splits.items()
    }
    return {name: named[name] for name in sorted(named, key=rank)}


def _read_yaml(path: str, home: str, log: Log) -> DataSet:
    """Where it has lost a split, the labels under `home` that it does not name are read too."""
    yaml = yolo_yaml.Yaml(path, home)
    splits = yaml.read(log)
    if yaml.is_incomplete:
        survey = _Survey(home, ["yolo"], Log(), heeds_yamls=False)
        used = set(map(os.path.dirname, yaml.used))
        folders = survey.places().get("yolo", [])
        unused = [f for f in folders if not any(files.is_within(own, f) for own in used)]
        others = _by_name(home, _read_yolo(unused, yaml.schema))
        others = {f"./{name}" if name in splits else name: x for name, x in others.items()}
        log.note(
            "stale_path", "Labels that training will not find, since the yaml lacks them", [*others]
        )
        splits.update(others)
    return DataSet("yolo", splits, log)


def _read_found(survey: _Survey, kind: str, paths: list[str]) -> dict[str, Labels]:
    if kind == "yolo":
        homes = list(map(yolo_layout.images_for, paths))
        folders = survey.folders["images"]
        unlabelled = [f for f in folders if not any(files.is_within(f, home) for home in homes)]
        survey.note_skipped("Folders of images with no labels", unlabelled)
        survey.note_skipped("Broken links", (p for p in survey.skipped if not os.path.exists(p)))
        return _read_yolo(paths, yolo_rows.Schema())
    survey.note_skipped("JSON files of other tasks, or with no boxes", survey.skipped)
    if kind == "voc":
        found = (voc_sets.read(path, survey.root, survey.log) for path in paths)
        return {path: labels for splits in found for path, labels in splits.items()}
    return survey.coco or {path: _read_dota(path) for path in paths}


def _read_under_yaml(survey: _Survey, wanted: Sequence[str]) -> DataSet:
    """If the yaml leads to no labels, the folder is read as if it had none."""
    try:
        data = _read_yaml(survey.yamls[0], survey.root, survey.log)
    except Unreadable as error:
        survey.log.errors.append(error)
    else:
        homes = [yolo_layout.labels_for(labels.source) for labels in data.splits.values()]
        if homes:
            folders = survey.places().get("yolo", [])
            others = (f for f in folders if not any(_overlap(f, home) for home in homes))
            survey.note_skipped("Labels that the yaml does not name", others)
            return data
    return _read_folder(survey.root, wanted, survey.log, heeds_yamls=False)


def _overlap(one: str, other: str) -> bool:
    return files.is_within(one, other) or files.is_within(other, one)


def _read_folder(root: str, wanted: Sequence[str], log: Log, heeds_yamls: bool = True) -> DataSet:
    survey = _Survey(root, wanted, log, heeds_yamls)
    places = survey.places()
    if len(survey.yamls) == 1 and set(places) <= {"yolo"}:
        return _read_under_yaml(survey, wanted)

    found = [*places.items(), *(("yolo", [path]) for path in survey.yamls)]
    if len(found) > 1:
        choices = ", ".join(f"{path} ({kind})" for kind, paths in found for path in paths)
        advice = "choose with --format, or pass" if len(dict(found)) > 1 else "pass"
        cause = f"holds more than one set of labels; {advice} one of these"
        log.errors.insert(0, Unreadable(root, cause, choices))
    elif found:
        return DataSet(found[0][0], _by_name(root, _read_found(survey, *found[0])), log)
    elif (labels := yolo_layout.labels_for(root)) != root and os.path.isdir(labels):
        return _read_folder(labels, wanted, log)
    return DataSet("", {}, log)


def _read_file(path: str) -> DataSet:
    folder, name = os.path.split(path)
    suffix, log = os.path.splitext(name)[1].lower(), Log()
    if suffix in _YAML:
        return _read_yaml(path, folder, log)
    if suffix == ".json":
        return DataSet("coco", {name: coco.read(path)}, Log())
    if suffix == ".xml":
        return DataSet("voc", {name: voc.read(path, [path], log)}, Log())
    if suffix != ".txt":
        raise Unreadable(path, "expected a folder, or a .json, .yaml, .xml or .txt file")
    if _text_format(folder, [path]) == "dota":
        return DataSet("dota", {name: dota.read(path, [path], log)}, Log())
    is_list = "".join(files.first_row(path)).lower().endswith(images.SUFFIXES)
    if not (pairs := yolo_layout.of_list(path, log) if is_list else [yolo_layout.Pair(path, path)]):
        return DataSet("yolo", {}, log)
    return DataSet("yolo", {name: yolo.read(path, pairs, yolo_rows.Schema(), log)}, Log())


def read(path: str, only: str | None = None) -> DataSet:
    """`only` is one of `FORMATS`, for a folder that holds several.

    It has no splits only if its log has errors.
    """
    try:
        os.stat(path)
    except OSError as error:
        raise Unreadable(path, str(error.strerror)) from None
    path, wanted = os.path.abspath(path), [only] if only else FORMATS
    data = _read_folder(path, wanted, Log()) if os.path.isdir(path) else _read_file(path)
    if not (data.splits or data.log.errors):
        raise Unreadable(path, f"found no {' or '.join(map(str.upper, wanted))} labels")
    if data.splits and data.format not in wanted:
        raise Unreadable(path, f"holds {data.format.upper()} labels, but --format is {only}")
    return data

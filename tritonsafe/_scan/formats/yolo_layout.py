"""Which label file belongs to which image, in YOLO's folders and lists."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable, NamedTuple

from tritonsafe._scan import files, images
from tritonsafe._scan.errors import Unreadable, expected
from tritonsafe._scan.findings import DROPPED, Cause, Log
from tritonsafe._scan.formats import yolo_rows


class Pair(NamedTuple):
    #: Where the images are not on this machine, a label file stands for its image.
    image: str
    #: Or "".
    label: str
    #: The image's path as ultralytics has it, or None if the images are not on this machine.
    as_loaded: str | None = None


def _swap(folder: str, old: str, new: str) -> str:
    """`folder`, with the last part that is called `old`, if any, renamed."""
    parts = Path(folder).parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() == old:
            names = (new.title(), new.upper(), new) if parts[index] != old else (new, new.title())
            twins = [os.path.join(*parts[:index], name, *parts[index + 1 :]) for name in names]
            return next(filter(os.path.isdir, twins), twins[0])
    return folder


def labels_for(folder: str) -> str:
    return _swap(folder, "images", "labels")


def images_for(labels: str) -> str:
    twins = (_swap(labels, "labels", name) for name in ("images", "JPEGImages"))
    return next(filter(os.path.isdir, twins), labels)


def is_its_folder(folder: str) -> bool:
    return "labels" in [part.lower() for part in Path(folder).parts[-2:]]


def exists(folder: str) -> bool:
    """Whether this folder of images, or at least its labels, is on this machine."""
    return os.path.isdir(folder) or os.path.isdir(labels_for(folder))


def label_as_loaded(image: str) -> str:
    """The one place where ultralytics looks. It tries no other spelling."""
    before, found, after = image.rpartition(f"{os.sep}images{os.sep}")
    return f"{files.stem(os.path.join(before + os.sep, 'labels', after) if found else image)}.txt"


def _pair(image: str, label: str, as_loaded: str) -> Pair:
    sought = label_as_loaded(as_loaded)
    return Pair(image, sought if sought != label and os.path.isfile(sought) else label, as_loaded)


def _without_images(labels: str, texts: list[str], log: Log) -> list[Pair]:
    others = []
    if not is_its_folder(labels):
        rows = zip(texts, map(files.first_row, texts))
        others = [path for path, words in rows if words and not files.is_mostly_numbers(words)]
    log.note("skipped", "Text files that are not labels", others)
    return [Pair(path, path) for path in sorted(set(texts) - set(others))]


def of_folders(folder: str, labels: str, log: Log) -> list[Pair]:
    """`folder` has the images. If `labels` is not there, their labels are beside them."""
    paths = files.under(folder, log)
    if not os.path.isdir(labels):
        labels = folder
    texts = files.ending(paths if labels == folder else files.under(labels, log), ".txt")
    if not (found := files.ending(paths, *images.SUFFIXES)):
        return _without_images(labels, files.label_texts(texts), log)

    by_stem = {files.stem(path[len(labels) :]): path for path in texts}
    real = os.path.realpath(folder)  # ultralytics resolves links before it looks for labels
    names = [path[len(folder) :] for path in found]
    pairs = [_pair(folder + n, by_stem.get(files.stem(n), ""), real + n) for n in names]
    stems, used = set(map(files.stem, names)), {pair.label for pair in pairs}
    unpaired = (path for stem, path in by_stem.items() if stem not in stems and path not in used)
    strays = files.label_texts(unpaired)
    log.note("no_image", "Label files left out because they have no image", strays)
    cause = Cause(DROPPED, "no image of a known type has this name", ("ultralytics",))
    for path in strays:
        if yolo_rows.recognises(files.first_row(path)):
            log.add(cause, path[len(labels) + 1 :], path)
    return pairs


def of_list(path: str, log: Log, search: Callable[[str], str] = lambda written: "") -> list[Pair]:
    """For a text file with an image's path on each line. `search` finds a folder that has moved."""
    folders: dict[str, tuple[str, dict[str, str]]] = {}
    pairs = []
    errors: list[Unreadable] = []
    for number, line in files.lines(path, errors):
        written, name = os.path.split(line.strip().replace("\\", "/"))
        if name.startswith("."):
            continue
        if "\0" in line or not name.lower().endswith(images.SUFFIXES):
            errors.append(
                Unreadable(path, f"line {number}", expected("the path of an image", line))
            )
            continue
        # ultralytics starts from the list's folder only after "./". Other tools always do.
        bases = [os.curdir, os.path.dirname(path)][:: -1 if line.startswith("./") else 1]
        if written not in folders:
            places = [os.path.abspath(os.path.join(base, written)) for base in bases]
            if not (folder := next(filter(exists, places), "")):
                cause = f"there is no folder {written}"
                log.errors.append(Unreadable(path, f"line {number}", cause))
                folder = search(written) or places[0]
            folders[written] = folder, _by_stem(labels_for(folder), log)
        folder, by_stem = folders[written]
        as_loaded = os.path.abspath(os.path.join(bases[0], line))
        pairs.append(
            _pair(os.path.join(folder, name), by_stem.get(files.stem(name), ""), as_loaded)
        )
    log.malformed(os.path.basename(path), errors, ("ultralytics",))
    if any(os.path.isfile(pair.image) for pair in pairs):
        return pairs
    is_found = any(exists(folder) for folder, _ in folders.values())
    return [Pair(pair.image, pair.label) for pair in pairs] if is_found else []


def _by_stem(labels: str, log: Log) -> dict[str, str]:
    texts = files.ending(files.listing(labels, log)[1], ".txt") if os.path.isdir(labels) else []
    return {files.stem(os.path.basename(text)): text for text in texts}

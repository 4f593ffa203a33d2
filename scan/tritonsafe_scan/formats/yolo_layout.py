"""Which label file belongs to which image, in YOLO's folders and lists."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from tritonsafe_scan import files
from tritonsafe_scan.errors import Missing, Unreadable, expected


class Pairs(NamedTuple):
    #: Where the images are not on this machine, the label files stand for them.
    images: list[str]
    #: For each image, its label file or "".
    labels: list[str]
    #: Label files with no image.
    strays: list[str]


def _swap(folder: str, old: str, new: str) -> str:
    """`folder`, with the last part that is called `old`, if any, renamed."""
    parts = Path(folder).parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() == old:
            name = new.title() if parts[index].istitle() else new
            return os.path.join(*parts[:index], name, *parts[index + 1 :])
    return folder


def labels_for(images: str) -> str:
    return _swap(images, "images", "labels")


def images_for(labels: str) -> str:
    twins = (_swap(labels, "labels", name) for name in ("images", "JPEGImages"))
    return next(filter(os.path.isdir, twins), labels)


def exists(images: str) -> bool:
    """Whether this folder of images, or at least its labels, is on this machine."""
    return os.path.isdir(images) or os.path.isdir(labels_for(images))


def of_folders(images: str, labels: str) -> Pairs:
    found = files.ending(files.under(images), *files.IMAGES)
    texts = files.label_texts(files.under(labels))
    if not found:
        return Pairs(texts, texts, [])
    by_stem = {files.stem(path[len(labels) :]): path for path in texts}
    paired = [by_stem.get(files.stem(path[len(images) :]), "") for path in found]
    return Pairs(found, paired, sorted(set(texts) - set(paired)))


def of_list(path: str) -> Pairs:
    """For a text file with an image's path on each line."""
    folders: dict[str, tuple[str, dict[str, str]]] = {}
    pairs = Pairs([], [], [])
    for number, line in enumerate(files.read_text(path).splitlines(), 1):
        written, name = os.path.split(line.strip().replace("\\", "/"))
        if not (written or name) or name.startswith("."):
            continue
        if not name.lower().endswith(files.IMAGES):
            raise Unreadable(path, f"line {number}", expected("the path of an image", line))
        if written not in folders:
            folders[written] = _listed_folder(path, number, written)
        folder, by_stem = folders[written]
        pairs.images.append(os.path.join(folder, name))
        pairs.labels.append(by_stem.get(files.stem(name), ""))
    return pairs


def _listed_folder(path: str, line: int, written: str) -> tuple[str, dict[str, str]]:
    """Where a folder in a list really is, and its label files by stem."""
    for base in (os.path.dirname(path), os.curdir):
        if exists(folder := os.path.abspath(os.path.join(base, written))):
            labels = labels_for(folder)
            texts = files.label_texts(files.listing(labels)[1]) if os.path.isdir(labels) else []
            return folder, {files.stem(os.path.basename(text)): text for text in texts}
    raise Missing(path, f"line {line}", f"there is no folder {written}")

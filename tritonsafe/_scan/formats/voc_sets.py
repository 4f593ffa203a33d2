"""VOC's `ImageSets`: text files that list the images of each split."""

from __future__ import annotations

import os
import re

from tritonsafe._scan import files
from tritonsafe._scan.errors import NotLabels, Unreadable
from tritonsafe._scan.findings import FATAL, Cause, Log, Note
from tritonsafe._scan.formats import voc
from tritonsafe._scan.labels import Labels
from tritonsafe._scan.loaders.voc import FRAMEWORK

#: A class's own list, such as cat_train.txt, has a mark after each name.
_MARK = re.compile(r"-?1|0")
_NO_FILE = Cause(FATAL, "a listed image has no XML file", FRAMEWORK)


def _lists(sets: str, log: Log) -> dict[str, list[tuple[int, str]]]:
    """The lines of each split's list."""
    folder = next(filter(os.path.isdir, (os.path.join(sets, "Main"), sets)), "")
    lists = {}
    for path in files.label_texts(files.listing(folder, log)[1] if folder else []):
        words = files.first_row(path)
        if not (len(words) == 2 and _MARK.fullmatch(words[1]) and "_" in os.path.basename(path)):
            errors: list[Unreadable] = []
            lists[path] = [(number, line.strip()) for number, line in files.lines(path, errors)]
            log.errors += errors
    joined, *parts = (
        {name for _, name in lists.get(os.path.join(folder, f"{key}.txt"), [])}
        for key in ("trainval", "train", "val")
    )
    if joined <= parts[0] | parts[1]:  # its images would count twice
        lists.pop(os.path.join(folder, "trainval.txt"), None)
    return lists


def read(folder: str, root: str, whole: Log) -> dict[str, Labels]:
    """The splits of a folder of labels, by their paths. Lists outside `root` are not heeded."""
    rest = Log()
    paths = files.ending(files.under(folder, rest), ".xml")
    by_stem = {files.stem(path[len(folder) + 1 :]).replace(os.sep, "/"): path for path in paths}
    sets = os.path.join(os.path.dirname(folder), "ImageSets")
    splits, listed = {}, set()
    for path, lines in _lists(sets, whole).items() if files.is_within(sets, root) else ():
        log, own = Log(), [by_stem[name] for _, name in lines if name in by_stem]
        if absent := [f"line {number}" for number, name in lines if name not in by_stem]:
            log.add(_NO_FILE, os.path.basename(path), path, absent)
        if own:
            splits[path] = voc.read(folder, own, log)
            listed.update(own)
        elif lines:
            whole.notes.append(Note("skipped", "A list names no XML file that is there", [path]))

    try:
        if unlisted := [path for path in paths if path not in listed]:
            splits[folder] = voc.read(folder, unlisted, rest)
    except NotLabels:
        whole.note("skipped", "XML files that are not VOC labels", unlisted)
    if listed and folder in splits:
        splits[folder] = splits[folder]._replace(loaded=())
        rest.notes.append(Note("unlisted", "No list in ImageSets/Main names these images"))
    return splits

"""COCO JSON. The counts are of what the file means, so 7 and "7" are one id."""

from __future__ import annotations

import contextlib
import gc
import os
import re
from collections import defaultdict
from itertools import chain, repeat
from typing import Any, Iterator

import numpy as np

from tritonsafe._scan import files
from tritonsafe._scan.findings import Log, Note
from tritonsafe._scan.formats import coco_file
from tritonsafe._scan.labels import Labels, numbered
from tritonsafe._scan.loaders import coco as loaders
from tritonsafe._scan.loaders import image_files

_AN_ID = "a number or a string"
_PREFIX = re.compile(r"^(instances|annotations?)_|_(instances|annotations?|coco)$")


def _ids(values: list[Any]) -> list[Any]:
    if not set(map(type, values)) <= {int, float, str}:
        raise TypeError
    return values


def _spelled(values: list[Any]) -> list[str]:
    values = _ids(["" if value is None else value for value in values])
    if float in set(map(type, values)):
        values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    return list(map(str, values))


def _numbers(values: list[Any]) -> np.ndarray:
    """A null is NaN, which is how JavaScript and pandas write one."""
    numbers = np.array(values, float)
    if numbers.ndim != 1:
        raise TypeError
    return numbers


def _boxes(values: list[Any]) -> np.ndarray:
    if not (set(map(type, values)) <= {list} and set(map(len, values)) <= {4}):
        raise TypeError
    return _numbers(list(chain.from_iterable(values))).reshape(-1, 4)


def _image_folder(path: str, names: list[str]) -> str:
    """Of the usual places, the one that has most of a sample of the images, or ""."""
    here, name = os.path.split(path)
    above, split = os.path.dirname(here), _PREFIX.sub("", files.stem(name))
    inner = (split, f"images/{split}", f"{split}/images", "", "images", "data", "JPEGImages")
    sample = names[:: len(names) // 20 + 1]
    places = [os.path.join(base, part) for base in (here, above) for part in inner]
    found = [sum(os.path.isfile(os.path.join(place, x)) for x in sample) for place in places]
    return places[found.index(max(found))] if any(found) else ""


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
    images, annotations, categories = coco_file.read(path)
    log = Log()

    ids = images.column("id", _ids, _AN_ID, "")
    file_names = images.column("file_name", _spelled, "a string", "")
    names = [name or f"id {key}" for name, key in zip(file_names, _spelled(ids))]
    sides = [images.column(key, _numbers, "a number", None) for key in ("width", "height")]
    last = {key: index for index, key in enumerate(ids)}  # the one that pycocotools keeps
    kept = list(last.values())

    # For each annotation, the index of its image: with its id as written, or as meant.
    image_ids = annotations.column("image_id", _ids, _AN_ID, "no image")
    image = np.fromiter(map(last.get, image_ids, repeat(-1)), np.int64, len(image_ids))
    is_attached = image >= 0
    if len(loose := np.flatnonzero(~is_attached)):
        meant = dict(zip(_spelled(list(last)), kept))
        image[loose] = [meant.get(key, -1) for key in _spelled([image_ids[i] for i in loose])]
    category, _ = numbered(annotations.column("category_id", _spelled, _AN_ID, ""))
    boxes = annotations.column("bbox", _boxes, "[x, y, width, height]", [None] * 4)
    is_crowd = annotations.column("iscrowd", _numbers, "0 or 1", 0) > 0

    def owner(index: int) -> str:
        return names[image[index]] if image[index] >= 0 else f"id {image_ids[index]}"

    errors = defaultdict(list)
    for table, name in ((images, names.__getitem__), (annotations, owner), (categories, None)):
        for index, error in sorted(table.errors.items()):
            errors[name(index) if name else os.path.basename(path)].append(error)
    for image_name, own in errors.items():
        log.malformed(image_name, own)
    is_sound = np.ones(len(boxes), bool)
    is_sound[list(annotations.errors)] = False

    hidden = [index for index, key in enumerate(ids) if last[key] != index]
    text = "Images left out because a later one has the same id, and takes their boxes"
    log.note("repeated_id", text, [names[index] for index in hidden])
    if strays := [owner(index) for index in np.flatnonzero((image < 0) & is_sound).tolist()]:
        text = f"Annotations left out because no image has their image_id: {len(strays):,}"
        log.notes.append(Note("no_image", text, list(dict.fromkeys(strays))))
    if crowds := int(is_crowd.sum()):
        text = "Regions marked iscrowd, left out because trainers assign no anchor to them"
        log.notes.append(Note("iscrowd", f"{text}: {crowds:,}"))

    sizes = np.column_stack(sides)
    parsed = loaders.Parsed(
        names=names,
        sizes=sizes,
        hidden={index: last[ids[index]] for index in hidden},
        image=image,
        owner=owner,
        is_attached=is_attached,
        is_sound=is_sound,
        is_crowd=is_crowd,
        boxes=boxes,
    )
    loader = loaders.Loader(images, annotations, categories, parsed, log)
    loaded = loader.load()
    file_sizes = np.zeros_like(sizes)
    if folder := _image_folder(path, [name for name in file_names if name]):
        listed = [index for index in kept if file_names[index]]
        paths = [os.path.join(folder, file_names[index]) for index in listed]
        listed_names = [names[index] for index in listed]
        file_sizes[listed] = image_files.check(listed_names, paths, sizes[listed], "mmdet", log)

    is_used = (image >= 0) & is_sound & ~is_crowd
    position = np.zeros(len(ids), np.int64)
    position[kept] = range(len(kept))
    corners = boxes[is_used]
    corners[:, 2:] += corners[:, :2]
    return Labels(
        source=path,
        names=[names[index] for index in kept],
        sizes=sizes[kept],
        image=position[image[is_used]],
        category=category[is_used],
        boxes=corners,
        classes=max(len(np.unique(category[is_sound])), len(categories.records)),
        log=log,
        has_images=bool(folder),
        file_sizes=file_sizes[kept],
        loaded=loaded,
        has_masks=loader.has_masks,
    )

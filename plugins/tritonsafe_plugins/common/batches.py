"""Naming images, for `Plugin.images` and `Plugin.labels`.

Those of the running batch are read from the callers' variables when a name is needed.
"""

from __future__ import annotations

import heapq
from types import FrameType
from typing import Any, Iterable, Iterator, Mapping, Sequence, Tuple

from torch.utils.data import DataLoader

from tritonsafe.experimental import Labels, ignoring, images, log, scopes, variables_of
from tritonsafe.plugin import count_boxes

#: A name, and a number of boxes.
Image = Tuple[str, int]

_IN_A_MOSAIC = 4

#: No sample has the boxes of more images than this, repeats included: two mosaics of nine, mixed
#: up, with their objects pasted in again.
_MOST_TILES = 36


def plain_list(value: Any) -> Sequence[Any]:
    """The value if it is a list, and else nothing. To read any other could load it or use it up."""
    return value if type(value) in (list, tuple) else ()


def check_labels(samples: Iterable[Labels]) -> None:
    """Warns of each crowded image of a data set. Every rank builds the same one."""
    if not log.rank():
        with ignoring(AttributeError, LookupError, TypeError, ValueError):  # a fork's own labels
            for sample in samples:
                if count := len(sample.classes):
                    count_boxes(count, sample.name)


def is_defined_in(data_set: Any, method: str, *packages: str) -> bool:
    """Whether one of those packages defines that method of the data set."""
    module = str(getattr(getattr(type(data_set), method, None), "__module__", ""))
    return module.startswith(tuple(f"{package}." for package in packages))


def class_with(data_set: Any, method: str) -> str:
    """The name of the class that defines that method of the data set."""
    return str(getattr(getattr(type(data_set), method, None), "__qualname__", "")).partition(".")[0]


def name_of(record: Mapping[str, Any]) -> str:
    """For mmdet's records and detectron2's."""
    name = next(filter(None, map(record.get, ("img_path", "file_name", "filename"))), None)
    return str(name or images.by_id(record["img_id" if "img_id" in record else "image_id"]))


def labels_of(record: Mapping[str, Any], classes: Any, boxes: Any) -> Labels:
    """For mmdet's records and detectron2's. Both keep wide and tall images apart."""
    width, height = (float(record.get(side) or 0) for side in ("width", "height"))
    return Labels(name_of(record), classes, boxes, pixels=int(width * height), group=width > height)


def data_sets(frames: Iterable[FrameType]) -> Iterator[Any]:
    """Those of the loaders that the frames hold, as variables or as attributes of `self`."""
    for frame in frames:
        found = variables_of(frame)
        for value in (*found.values(), *getattr(found.get("self"), "__dict__", {}).values()):
            if issubclass(type(value), DataLoader):  # `isinstance` would wake lazy objects
                yield value.dataset


def targets() -> Sequence[Mapping[str, Any]]:
    """The nearest caller's, if they are a dict for each image, as in torchvision and DETR."""
    for x in (x for found in scopes("targets", "labels") for x in found.values()):
        is_list = isinstance(x, (list, tuple)) and x
        if is_list and all(isinstance(one, Mapping) and "boxes" in one for one in x):
            return x
    return []


def names_of(batch: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for place, target in enumerate(batch):
        if isinstance(target.get("image_path"), str):
            yield target["image_path"]
        elif "image_id" in target:
            yield images.by_id(target["image_id"])
        else:
            yield f"image {place} of the batch"


def in_targets(boxes: float) -> list[Image]:
    """`Plugin.images`, for code whose targets are a dict for each image."""
    batch = targets()
    return with_about(boxes, [(name, len(x["boxes"])) for name, x in zip(names_of(batch), batch)])


def with_about(boxes: float, batch: Sequence[Image]) -> list[Image]:
    """The only one, or those within a factor of two of `boxes` or else of the fullest."""
    if len(batch) == 1 and boxes:
        return list(batch)
    wanted = min(boxes, max((count for _, count in batch), default=0))
    return [(name, count) for name, count in batch if wanted / 2 <= count <= wanted * 2]


def source_of_mosaic(sample: Image, labelled: Mapping[str, int]) -> list[Image]:
    """The image of a data set that a crowded sample has its boxes from, if that is certain.

    A mosaic has the name of its first tile, which may be a calm one, and the other names are lost.
    The data set's fullest image must be in it if no others could have that many boxes together.
    """
    name, count = sample
    if labelled[name] >= count / _IN_A_MOSAIC:
        return [(name, labelled[name])]
    fullest, *others = heapq.nlargest(2, labelled.items(), key=lambda image: image[1])
    is_certain = all(count > boxes * _MOST_TILES for _, boxes in others)
    return [fullest] if is_certain else []

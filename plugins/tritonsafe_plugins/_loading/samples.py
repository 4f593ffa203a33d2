"""Reading a loaded sample or batch, whatever its layout."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any, Hashable, Iterator, Mapping, NamedTuple

import numpy as np
import torch

from tritonsafe._reporting.images import Image, printable
from tritonsafe_kernels.errors import ignoring
from tritonsafe_plugins._families.batches import by_id

_FILE = re.compile(
    r"[^\0]{1,1024}\.(jpe?g|png|bmp|tiff?|webp|gif|p[bgp]m|jp2|avif|heic|dng|exr|dcm|nii(\.gz)?"
    r"|np[yz]|pt)",
    re.IGNORECASE,
)

_NAMES = "im_file", "img_path", "image_path", "file_name", "filename", "image_file", "path"
_IDS = "image_id", "img_id"
_BOXES = "gt_boxes", "gt_bboxes", "boxes", "bboxes", "bbox"
_CLASSES = (
    *("gt_classes", "gt_labels", "class_labels", "labels", "cls", "classes"),
    *("category_id", "category", "label", "class_id", "target"),
)

#: A variable may hold a whole data set's annotations, so only so much of it is read.
_DEEPEST, _MOST_PARTS = 5, 2000


class Sample(NamedTuple):
    """What is not known is None."""

    #: Its index in the data set that the loader was given.
    key: Any = None
    name: str | None = None
    objects: int | None = None
    #: The lowest class id and the highest.
    classes: tuple[int, int] | None = None
    pixels: int | None = None
    #: Samples of one shape can share a batch.
    shape: Hashable = None
    #: What loading it raised.
    error: str | None = None

    def __str__(self) -> str:
        name = "" if self.name is None else printable(self.name)
        key = "" if self.key is None else f"[{printable(str(self.key)):.80}]"
        count = (
            "" if self.objects is None else f"({self.objects:,} object{'s' * (self.objects != 1)})"
        )
        return " ".join(filter(None, (key, name, count)))

    def as_image(self) -> Image:
        return Image(self.name or f"index {self.key}", self.objects or 0)

    def as_json(self) -> dict[str, Any]:
        index = self.key if isinstance(self.key, (int, type(None))) else str(self.key)
        return {"index": index, "name": self.name, "objects": self.objects}


def plain(key: Any) -> Any:
    """A sampler may give NumPy's integers, or tensors."""
    return key.tolist() if isinstance(key, (np.generic, np.ndarray, torch.Tensor)) else key


def file_name(value: Any) -> str | None:
    """The value as text, if it looks like the name of an image's file."""
    is_text = issubclass(type(value), (str, os.PathLike))
    return str(value) if is_text and _FILE.fullmatch(str(value)) else None


def _is_array(value: Any) -> bool:
    return issubclass(type(value), (torch.Tensor, np.ndarray))


def _is_records(value: Any) -> bool:
    """As COCO has them, one for each object."""
    is_list = type(value) is list and len(value) > 0
    return is_list and isinstance(value[0], Mapping) and "bbox" in value[0]


def _parts(value: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The value and all that it holds, each with the nearest name. A wrapper's field has none."""
    yield key, value
    if depth == _DEEPEST or _is_array(value) or _is_records(value):
        return
    if isinstance(value, Mapping):
        inner = [(str(name), x) for name, x in itertools.islice(value.items(), _MOST_PARTS)]
    elif isinstance(value, (list, tuple)):
        names = getattr(value, "_fields", None) or [key] * 16
        inner = list(zip(names, value))
    elif type(value).__module__.startswith("PIL."):
        inner = [("", getattr(value, "filename", None))]
    else:
        fields = getattr(value, "__dict__", {}).items()
        inner = [
            (key if name in ("tensor", "_data") else name.lstrip("_"), x) for name, x in fields
        ]
    for name, x in inner:
        if not name.startswith("ignore"):
            yield from _parts(x, name, depth + 1)


def _first(parts: list[tuple[str, Any]], keys: tuple[str, ...]) -> Iterator[Any]:
    return (value for wanted in keys for key, value in parts if key == wanted)


def _name(parts: list[tuple[str, Any]]) -> str | None:
    named = (str(x) for x in _first(parts, _NAMES) if isinstance(x, (str, os.PathLike)))
    return next(named, None) or next(filter(None, (file_name(x) for _, x in parts)), None)


def _image_id(parts: list[tuple[str, Any]]) -> str | None:
    for value in _first(parts, _IDS):
        with ignoring(RuntimeError, ValueError):  # there are several, or the GPU has failed
            return by_id(value)
    return None


def _is_table(x: Any) -> bool:
    """A row for each box, which may have its class and its image too."""
    return _is_array(x) and (x.shape == (0,) or (x.ndim == 2 and 4 <= x.shape[1] <= 6))


def _is_whole(x: Any) -> bool:
    return isinstance(x, (int, np.integer)) or (
        _is_array(x) and bool(re.search(r"\bint", str(x.dtype)))
    )


def _objects(parts: list[tuple[str, Any]]) -> int | None:
    unnamed = [x for key, x in parts if key in ("", "annotations", "instances", "objects")]
    rows = (
        *_first(parts, _BOXES),
        *(x for _, x in parts if _is_records(x)),
        *_first(parts, _CLASSES),
        *(x for x in unnamed if _is_table(x) or (type(x) is list and not x)),
        *(x for x in unnamed if _is_array(x) and x.ndim == 1 and _is_whole(x)),
    )
    return next((len(x) for x in rows if type(x) is list or (_is_array(x) and x.ndim)), None)


def _class_ids(parts: list[tuple[str, Any]]) -> Iterator[Any]:
    """The likeliest first."""
    yield from _first(parts, _CLASSES)
    yield from ([x.get("category_id") for x in rows] for _, rows in parts if _is_records(rows))
    unnamed = [x for key, x in parts if not key]
    yield from (x for x in unnamed if _is_array(x) and _is_whole(x) and not _is_table(x))
    yield from (x[:, x.shape[1] - 5] for x in unnamed if _is_table(x) and x.shape[1:] > (4,))
    yield from (x for x in unnamed if not _is_array(x) and _is_whole(x))


def class_range(ids: Any) -> tuple[int, int] | None:
    """None unless they are whole numbers."""
    with ignoring(RuntimeError, TypeError, ValueError, OverflowError):
        if _is_array(ids) or isinstance(ids, (int, np.integer, list)):
            values = np.asarray(ids.detach().cpu() if isinstance(ids, torch.Tensor) else ids)
            if values.dtype.kind in "iuf" and (values == np.floor(values)).all():
                return int(values.min()), int(values.max())
    return None


def _shape(parts: list[tuple[str, Any]]) -> tuple[int, ...] | None:
    for _, x in parts:
        if _is_array(x) and x.ndim >= 3:
            return tuple(x.shape)
        if type(x).__module__.startswith("PIL."):
            return (*x.size, 1)
    return None


def describe(sample: Any, key: Any = None) -> Sample:
    parts = list(itertools.islice(_parts(sample), _MOST_PARTS))
    objects, shape = _objects(parts), _shape(parts)
    classes = (
        None if objects == 0 else next(filter(None, map(class_range, _class_ids(parts))), None)
    )
    pixels = shape and int(np.prod(shape)) // max(min(shape), 1)
    return Sample(key, _name(parts) or _image_id(parts), objects, classes, pixels or None, shape)


def name_in(value: Any) -> str | None:
    """That of a variable which is a file's name, or one sample's record."""
    if issubclass(type(value), dict):
        return _name([(key, value[key]) for key in _NAMES if key in value])
    return file_name(value)


def in_batch(batch: Any, most: int) -> list[Sample]:
    """Its samples, if it is a loaded batch of at most so many, and has their names."""
    if issubclass(type(batch), dict):
        lists = {key: x for key, x in batch.items() if type(x) in (list, tuple) and len(x) <= most}
        count = max(map(len, lists.values()), default=0)
        rows = [{key: x[i] for key, x in lists.items() if len(x) == count} for i in range(count)]
    elif type(batch) in (list, tuple) and len(batch) <= most:
        rows = [x for x in batch if issubclass(type(x), dict)]
    else:
        return []
    found = list(map(describe, rows))
    if not (found and all(x.name for x in found) and any(_is_array(x) for _, x in _parts(batch))):
        return []
    if isinstance(batch, dict) and "batch_idx" in batch:  # all the boxes are in one tensor
        with ignoring(RuntimeError):
            owners = batch["batch_idx"].flatten().tolist()
            return [x._replace(objects=owners.count(i)) for i, x in enumerate(found)]
    return found

"""Finding the boxes, classes and image in a value of any layout.

It looks into dicts, lists, tuples and the attributes that an object holds. It calls no method,
property or iterator of the user's, since those may load data or use it up.
"""

from __future__ import annotations

import itertools
import re
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, Tuple

import numpy as np
import torch

#: Within this, reading a tensor's shape runs no `__torch_function__` of a subclass or a mode.
unobserved = torch._C.DisableTorchFunction

ARRAYS = torch.Tensor, np.ndarray

_has_names: Callable[[Any], bool] = getattr(torch.Tensor, "has_names", lambda _: False)

#: The names of fields that have a row for each object, and that only a detector's data has.
_OBJECTS = (
    *("gt_boxes", "gt_bboxes", "boxes", "bboxes", "bbox"),
    *("gt_classes", "gt_labels", "mask_labels"),
)
_CLASSES = (
    *("gt_classes", "gt_labels", "class_labels", "labels", "cls", "classes"),
    *("category_id", "category", "label", "class_id", "target"),
)
_UNNAMED = "", "annotations", "instances", "objects", "target", "targets"

#: A value may hold a whole data set's annotations, so only so much of it is read.
_DEEPEST, _MOST_FIELDS, _MOST_ITEMS, _MOST_KEYS = 8, 1000, 16, 64

_OPAQUE = (*ARRAYS, str, int, float, type(None), type, FunctionType, ModuleType, torch.nn.Module)

#: One step into a container: its type, the function that reads it, and the key to read.
Step = Tuple[type, Callable[[Any, Any], Any], Any]
Path = Tuple[Step, ...]


class Field(NamedTuple):
    #: The nearest key or attribute that leads to it. A wrapper's own attribute does not count.
    name: str
    value: Any
    path: Path = ()


def attributes(value: object) -> dict[str, Any]:
    """The attributes that it holds. A lazy proxy would wake for `vars`."""
    if any(type(vars(kind).get("__dict__")) is property for kind in type(value).__mro__):
        return {}
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _attribute(value: object, name: str) -> Any:
    return object.__getattribute__(value, "__dict__").get(name)


def _children(field: Field) -> Iterator[tuple[str, Step]]:
    value, kind = field.value, type(field.value)
    if issubclass(kind, dict):
        for key in list(itertools.islice(dict.keys(value), _MOST_KEYS)):
            if type(key) in (str, int):
                yield str(key), (kind, dict.get, key)
    elif issubclass(kind, (list, tuple)):
        base: Any = list if issubclass(kind, list) else tuple
        count = base.__len__(value)
        names = getattr(kind, "_fields", None) or [field.name] * min(count, _MOST_ITEMS)
        for place, name in enumerate(names[:count]):
            yield name, (kind, base.__getitem__, place)
    else:
        for key in list(itertools.islice(attributes(value), _MOST_KEYS)):
            name = field.name if key in ("tensor", "_data") else key.lstrip("_")
            yield name, (kind, _attribute, key)


def _walk(field: Field) -> Iterator[Field]:
    yield field
    if len(field.path) == _DEEPEST or issubclass(type(field.value), _OPAQUE):
        return
    for name, step in () if is_records(field.value) else _children(field):
        if not name.startswith("ignore"):
            _, read, key = step
            yield from _walk(Field(name, read(field.value, key), (*field.path, step)))


def fields_of(value: object) -> Iterator[Field]:
    """The value and what it holds, depth first."""
    return itertools.islice(_walk(Field("", value)), _MOST_FIELDS)


def named(fields: Sequence[Field], names: Iterable[str]) -> Iterator[Field]:
    """The fields that have one of `names`, in that order."""
    present = {field.name for field in fields}
    return (field for name in names if name in present for field in fields if field.name == name)


def is_array(value: object) -> bool:
    return issubclass(type(value), ARRAYS)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is not sparse or nested, and has no names, which most ops refuse."""
    is_odd = getattr(tensor, "is_nested", False) or _has_names(tensor)
    return tensor.layout is torch.strided and not is_odd


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Whether it is dense, and no wrapper such as a DTensor, whose ops may reach other ranks."""
    dispatch = getattr(type(tensor), "__torch_dispatch__", None)
    return dispatch is getattr(torch.Tensor, "__torch_dispatch__", None) and is_dense(tensor)


def is_records(value: Any) -> bool:
    """Whether it is a list of COCO's records, one for each object."""
    is_list = type(value) is list and len(value) > 0
    return is_list and type(value[0]) is dict and "bbox" in value[0]


def _is_table(value: Any) -> bool:
    """Whether it is an array [boxes, 4 to 6]. A row may have its class and its image too."""
    return is_array(value) and value.ndim == 2 and 4 <= value.shape[1] <= 6


def _is_integer(value: Any) -> bool:
    if is_array(value):
        return bool(re.search(r"\bint", str(value.dtype)))
    return issubclass(type(value), (int, np.integer))


def row_count(value: Any) -> int | None:
    if type(value) is list:
        return len(value)
    return value.shape[0] if issubclass(type(value), ARRAYS) and value.ndim else None


def names_objects(field: Field) -> bool:
    """Whether its name or its keys say that it has a row for each object.

    A list of arrays does not count, since it has one for each image or each object.
    """
    value = field.value
    if field.name not in _OBJECTS:
        return is_records(value)
    is_of_arrays = type(value) is list and len(value) > 0 and is_array(value[0])
    return row_count(value) is not None and not is_of_arrays


def is_unnamed_table(field: Field) -> bool:
    return field.name in _UNNAMED and _is_table(field.value)


def _has_a_row_each(field: Field) -> bool:
    """Whether it has a row for each object, unlike one box's four numbers or a mask of labels."""
    value = field.value
    if not row_count(value):
        return row_count(value) == 0
    if "box" not in field.name:
        return type(value) is list or value.shape[1:] in ((), (1,)) or field.name == "mask_labels"
    return not issubclass(type(value[0]), (int, float)) if type(value) is list else value.ndim > 1


def likely_objects(fields: Sequence[Field]) -> Iterator[Field]:
    """The fields whose rows are a sample's objects, the likeliest first."""
    yield from filter(_has_a_row_each, named(fields, _OBJECTS))
    yield from (x for x in fields if is_records(x.value))
    yield from filter(_has_a_row_each, named(fields, _CLASSES))
    unnamed = [x for x in fields if x.name in _UNNAMED]
    yield from (x for x in unnamed if _is_table(x.value) or row_count(x.value) == 0)
    yield from (
        x for x in unnamed if is_array(x.value) and x.value.ndim == 1 and _is_integer(x.value)
    )


def likely_classes(fields: Sequence[Field]) -> Iterator[Field]:
    """The fields that may hold a sample's class ids, the likeliest first."""
    yield from named(fields, _CLASSES)
    yield from (x for x in fields if is_records(x.value))
    unnamed = [x for x in fields if not x.name]
    yield from (x for x in unnamed if is_array(x.value) and _is_integer(x.value))
    yield from (x for x in unnamed if _is_table(x.value) and x.value.shape[1] > 4)
    yield from (x for x in unnamed if _is_integer(x.value))

"""What a data set's own lists say of a sample, without loading it.

A plugin may know how to read its labels. Any other data set may have a list of its files' names.
"""

from __future__ import annotations

import bisect
from functools import partial
from typing import Any, Callable, Sequence, TypeVar

from torch.utils.data import ConcatDataset, Subset

from tritonsafe._data import file_lists
from tritonsafe._data.notes import class_range
from tritonsafe._data.samples import on_host
from tritonsafe._patches import activation
from tritonsafe._patches.plugins import LabelReader, Labels
from tritonsafe._reporting.samples import Notes, Sample
from tritonsafe_kernels.errors import ignoring, reraise_interruption

T = TypeVar("T")


def label_reader(data_set: Any) -> LabelReader | None:
    """From whichever plugin knows the data set. It sees through `Subset` and `ConcatDataset`."""
    return _through_wrappers(data_set, partial(_from_a_plugin, "labels"))


def reader(data_set: Any) -> Callable[[int], Sample] | None:
    """`label_reader`, with each sample as a `Sample`."""
    read = label_reader(data_set)
    return None if read is None else lambda index: _as_sample(read(index))


def look_up(data_set: Any, keys: Sequence[Any]) -> list[Sample]:
    """Without their boxes, since these samples may outlive the data set."""
    with ignoring(Exception):  # a fork's own labels
        if read := _through_wrappers(data_set, _labels_or_name):
            inner = _inner_indices(data_set)
            return [
                read(x)._replace(key=x, boxes=None, inner_index=inner and inner(x))
                if type(x) is int
                else Sample(x)
                for x in keys
            ]
    return [Sample(key) for key in keys]


class Lister:
    """Names one data set's samples before they are loaded. It runs for every batch."""

    def __init__(self, data_set: Any) -> None:
        self._name_at = self._inner_at = None
        with ignoring(Exception):
            self._name_at = _through_wrappers(data_set, _namer)
            self._inner_at = _inner_indices(data_set)

    def notes(self, keys: list[Any]) -> Notes:
        if set(map(type, keys)) != {int}:
            return Notes(keys)
        try:
            inner = list(map(self._inner_at, keys)) if self._inner_at else ()
            return Notes(keys, inner, list(map(self._name_at, keys)) if self._name_at else ())
        except Exception as error:  # a fork's own labels, or an index that loading will refuse too
            reraise_interruption(error)
            return Notes(keys)


def _namer(data_set: Any) -> Callable[[int], str | None] | None:
    return _from_a_plugin("names", data_set) or file_lists.namer(data_set)


def _is_subset(data_set: Any) -> bool:
    """Whether it is torch's `Subset`, with indices that can be read without the user's code."""
    if getattr(type(data_set), "__getitem__", None) is not Subset.__getitem__:
        return False
    return type(data_set.indices) in (list, tuple, range) or on_host(data_set.indices)


def _inner_indices(data_set: Any) -> Callable[[int], int] | None:
    """For a `Subset`: from its index to that of the data set that it was taken from."""
    if not _is_subset(data_set):
        return None
    further = _inner_indices(data_set.dataset) or int
    return lambda index: further(int(data_set.indices[index]))


def _as_sample(labels: Labels) -> Sample:
    return Sample(
        name=labels.name,
        objects=len(labels.classes),
        classes=class_range(labels.classes),
        pixels=labels.pixels,
        shape=labels.group,
        boxes=labels.boxes,
    )


def _from_a_plugin(hook: str, data_set: Any) -> Callable[[int], Any] | None:
    """`hook` is "labels" or "names"."""
    for plugin in activation.of_imported_codebases():
        with ignoring(Exception):  # one plugin's fault must not silence the others
            if (reader_of := getattr(plugin, hook)) and (read := reader_of(data_set)):
                return read  # type: ignore[no-any-return]
    return None


def _labels_or_name(data_set: Any) -> Callable[[int], Sample]:
    if read := reader(data_set):
        return read
    name_at = file_lists.namer(data_set)
    return lambda index: Sample(None, name_at and name_at(index))


def _through_wrappers(
    data_set: Any, reader_of: Callable[[Any], Callable[[int], T] | None]
) -> Callable[[int], T] | None:
    """`reader_of` each data set within torch's own wrappers, by the outermost one's indices."""
    method = getattr(type(data_set), "__getitem__", None)
    if _is_subset(data_set):
        read = _through_wrappers(data_set.dataset, reader_of)
        return None if read is None else lambda index: read(int(data_set.indices[index]))
    if method is ConcatDataset.__getitem__:
        readers = [_through_wrappers(part, reader_of) for part in data_set.datasets]
        return partial(_from_its_part, data_set.cumulative_sizes, readers) if all(readers) else None
    return reader_of(data_set)


def _from_its_part(ends: list[int], readers: list[Any], index: int) -> Any:
    part = bisect.bisect_right(ends, index)
    return readers[part](index - [0, *ends][part])

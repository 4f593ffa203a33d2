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
from tritonsafe._data.samples import Sample
from tritonsafe._patches import activation
from tritonsafe._patches.plugins import LabelReader, Labels
from tritonsafe_kernels.errors import ignoring

T = TypeVar("T")


def label_reader(data_set: Any) -> LabelReader | None:
    """From whichever plugin knows the data set. It sees through `Subset` and `ConcatDataset`."""
    return _through_wrappers(data_set, _from_a_plugin)


def reader(data_set: Any) -> Callable[[int], Sample] | None:
    """`label_reader`, with each sample as a `Sample`."""
    read = label_reader(data_set)
    return None if read is None else lambda index: _as_sample(read(index))


def look_up(data_set: Any, keys: Sequence[Any]) -> list[Sample]:
    """Without their boxes, since these samples may outlive the data set."""
    with ignoring(Exception):  # a fork's own labels
        if read := _through_wrappers(data_set, _labels_or_name):
            return [
                read(x)._replace(key=x, boxes=None) if type(x) is int else Sample(x) for x in keys
            ]
    return [Sample(key) for key in keys]


def _as_sample(labels: Labels) -> Sample:
    return Sample(
        name=labels.name,
        objects=len(labels.classes),
        classes=class_range(labels.classes),
        pixels=labels.pixels,
        shape=labels.group,
        boxes=labels.boxes,
    )


def _from_a_plugin(data_set: Any) -> LabelReader | None:
    for plugin in activation.of_imported_codebases():
        with ignoring(Exception):  # one plugin's fault must not silence the others
            if plugin.labels and (read := plugin.labels(data_set)):
                return read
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
    if method is Subset.__getitem__:
        read = _through_wrappers(data_set.dataset, reader_of)
        return None if read is None else lambda index: read(int(data_set.indices[index]))
    if method is ConcatDataset.__getitem__:
        readers = [_through_wrappers(part, reader_of) for part in data_set.datasets]
        return partial(_from_its_part, data_set.cumulative_sizes, readers) if all(readers) else None
    return reader_of(data_set)


def _from_its_part(ends: list[int], readers: list[Any], index: int) -> Any:
    part = bisect.bisect_right(ends, index)
    return readers[part](index - [0, *ends][part])

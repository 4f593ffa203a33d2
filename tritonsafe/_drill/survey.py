"""Learning what is in each sample that a loader can draw."""

from __future__ import annotations

import random
import sys
import time
from typing import Any, Iterable, Iterator, NamedTuple

from torch.utils.data import DataLoader
from tqdm import tqdm

from tritonsafe._data import boxes, fields, labels
from tritonsafe._data.inputs import HAS_NAN, is_finite
from tritonsafe._data.notes import describe
from tritonsafe._data.samples import best_named, plain
from tritonsafe._drill.sampling import Draws
from tritonsafe._errors import summary
from tritonsafe._reporting import log
from tritonsafe._reporting.samples import Sample

UNREADABLE = "it cannot be read"


class Seen(NamedTuple):
    sample: Sample
    #: What is wrong with it, in words.
    faults: tuple[str, ...] = ()
    box_counts: boxes.BoxCounts | None = None

    def as_json(self) -> dict[str, Any]:
        sample = self.sample
        details = {"classes": sample.classes, "pixels": sample.pixels, "faults": self.faults}
        return {**sample.as_json(), **details}


class SampleTable(NamedTuple):
    #: By the `repr` of each one's index.
    samples: dict[str, Seen]
    from_labels: bool

    def at(self, keys: Iterable[Any]) -> list[Seen]:
        return [self.samples.get(repr(key)) or Seen(Sample(key)) for key in keys]


def copy_of(loader: Any, data_set: Any, batches: Iterable[Any], **options: Any) -> Any:
    """A loader with the same kind of workers."""
    if loader._auto_collation:
        options.update(batch_sampler=batches)
    else:
        options.update(sampler=(x[0] for x in batches), batch_size=None)
    if loader.num_workers:
        for name in ("worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout"):
            options[name] = getattr(loader, name)
    return DataLoader(data_set, num_workers=loader.num_workers, **options)


def _boxes_in(found: list[fields.Field]) -> Any:
    """Of shape [N, 4 or more]. A table with no name has its class or its image in front."""
    field = next(fields.likely_objects(found), fields.Field("", ()))
    if fields.is_records(field.value):
        return [record.get("bbox") for record in field.value]
    if "box" in field.name:
        return field.value
    return field.value[:, -4:] if getattr(field.value, "ndim", 0) == 2 else ()


def look_at(data_set: Any, key: Any) -> Seen:
    try:
        loaded = data_set[key]
    except Exception as error:
        return Seen(Sample(plain(key), error=summary(error)), (UNREADABLE,))
    found = list(fields.fields_of(loaded))
    counts = boxes.count(_boxes_in(found))
    has_nan = not counts.not_finite and not all(is_finite(field.value) for field in found)
    return Seen(describe(loaded, plain(key)), (HAS_NAN,) if has_nan else (), counts)


class _Described:
    """A data set of what is in another's samples."""

    def __init__(self, data_set: Any) -> None:
        self.data_set = data_set

    def __getattr__(self, name: str) -> Any:
        """For a `worker_init_fn`."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.data_set, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.data_set, name, value) if vars(self) else vars(self).update({name: value})

    def __getitem__(self, key: Any) -> Seen:
        return look_at(self.data_set, key)


def _as_given(samples: Any) -> Any:
    return samples if isinstance(samples, list) else [samples]


def _read(loader: Any, draws: Draws, seconds: float) -> Iterator[Seen]:
    """In an order of its own, so that a part of them is a fair sample."""
    order = random.Random(0).sample(draws.keys, len(draws.keys))
    step = 16 if loader._auto_collation and loader.num_workers else 1
    batches = ([*map(draws.restore, order[x : x + step])] for x in range(0, len(order), step))
    deadline = time.monotonic() + seconds
    for samples in copy_of(loader, _Described(loader.dataset), batches, collate_fn=_as_given):
        yield from samples
        if time.monotonic() > deadline:
            return


def with_faults_of_boxes(seen: list[Seen]) -> list[Seen]:
    as_corners = boxes.are_corners([x.box_counts for x in seen if x.box_counts])
    return [
        Seen(sample, (*faults, *(boxes.faults(counts, as_corners) if counts else ())))
        for sample, faults, counts in seen
    ]


def _labelled(sample: Sample, key: int) -> Seen:
    return Seen(sample._replace(key=key, boxes=None), box_counts=boxes.count(sample.boxes))


def _in_group(seen: Seen, group: int | None) -> Seen:
    return seen._replace(sample=seen.sample._replace(shape=group))


def survey(loader: Any, draws: Draws, seconds: float) -> SampleTable:
    """Each sample's `shape` in it is its group: only samples of one group share a batch."""
    keys = draws.keys
    read = labels.reader(loader.dataset) if all(type(key) is int for key in keys) else None
    if read:
        found: Iterable[Seen] = (_labelled(read(key), key) for key in keys)
    else:
        found = (_in_group(x, None) for x in _read(loader, draws, seconds))
    if (groups := getattr(loader.batch_sampler, "group_ids", None)) is not None:
        found = (_in_group(x, int(groups[x.sample.key])) for x in found)
    title = f"tritonsafe: reading {'labels' if read else 'samples'}"
    seen = list(
        tqdm(found, title, len(keys), file=sys.stderr, disable=bool(log.rank()), mininterval=0.5)
    )
    return SampleTable({repr(x.sample.key): x for x in with_faults_of_boxes(seen)}, bool(read))


def named(seen: list[Seen], data_set: Any) -> list[Seen]:
    """With the name from the data set's list, where that has one."""
    listed = labels.look_up(data_set, [x.sample.key for x in seen])
    return [x._replace(sample=best_named(x.sample, y)) for x, y in zip(seen, listed)]


def count_dropped(data_set: Any) -> int | None:
    """How many images ultralytics has left out as corrupt."""
    files, kept = (fields.attributes(data_set).get(name) for name in ("label_files", "labels"))
    if type(files) is list and type(kept) is list and labels.reader(data_set):
        return len(files) - len(kept)
    return None

"""Learning what a loader can draw, and what is in each of those samples."""

from __future__ import annotations

import itertools
import random
import sys
import time
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import torch.distributed as dist
from torch.utils.data import DataLoader
from tqdm import tqdm

from tritonsafe._errors import summary
from tritonsafe._reporting import log
from tritonsafe_plugins._loading import labels
from tritonsafe_plugins._loading.notes import describe
from tritonsafe_plugins._loading.samples import Sample, best_named, plain

#: These batch samplers put any samples together, apart from what the labels' shapes say.
_PLAIN = (
    *("NoneType", "BatchSampler", "AspectRatioBatchSampler", "_RepeatSampler", "YoloBatchSampler"),
    *("BatchSamplerShard", "SkipBatchSampler", "_IndexBatchSamplerWrapper"),
)


class Survey(NamedTuple):
    #: One pass of the loader's own batches, on this rank.
    batches: list[list[Any]]
    samples: list[Sample]
    #: How many samples the loader can draw.
    total: int
    from_labels: bool
    #: Whether a batch may be any samples of one `shape`. If not, only the loader's own will do.
    is_free: bool
    is_endless: bool


def ranks() -> tuple[int, int]:
    """This one, and how many there are."""
    is_shared = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_shared else (0, 1)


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


def _one_pass(loader: Any, sampler: Iterable[Any], size: int) -> tuple[list[list[Any]], bool]:
    """Its batches, and whether the sampler goes on for ever."""
    batches: list[list[Any]] = []
    count = 0
    for drawn in sampler:
        if count >= size + 2 * len(batches[0] if batches else [0]):
            return batches, True
        batches.append([*map(plain, drawn)] if loader._auto_collation else [plain(drawn)])
        count += len(batches[-1])
    return batches, False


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

    def __getitem__(self, key: Any) -> Sample:
        try:
            return describe(self.data_set[key], key)
        except Exception as error:
            return Sample(key, error=summary(error))


def _as_given(samples: Any) -> Any:
    return samples if isinstance(samples, list) else [samples]


def _read(loader: Any, keys: Sequence[Any], seconds: float) -> Iterator[Sample]:
    """In an order of its own, so that a part of them is a fair sample."""
    order = random.Random(0).sample(keys, len(keys))
    step = 16 if loader._auto_collation and loader.num_workers else 1
    batches = (order[start : start + step] for start in range(0, len(order), step))
    deadline = time.monotonic() + seconds
    for samples in copy_of(loader, _Described(loader.dataset), batches, collate_fn=_as_given):
        yield from (Sample(*x) for x in samples)
        if time.monotonic() > deadline:
            return


def survey(loader: Any, seconds: float, begun: Iterable[Any] = ()) -> Survey:
    """`begun` is the sampler's running pass. It is used up first, since passes may share state."""
    data_set, (_, world) = loader.dataset, ranks()
    size = len(data_set) if hasattr(data_set, "__len__") else 10**6
    batches, is_endless = _one_pass(loader, begun, size)
    if not is_endless:
        batches, is_endless = _one_pass(loader, loader._index_sampler, size)
    drawn = list(itertools.chain.from_iterable(batches))
    is_by_number = all(type(key) is int for key in drawn)
    is_whole = hasattr(data_set, "__len__") and (len(drawn) + len(batches[0])) * world > size
    if is_by_number:
        is_shared_out = world > 1 or is_endless or len(set(drawn)) < len(drawn) or loader.drop_last
        keys: Sequence[Any] = range(size) if is_whole and is_shared_out else sorted(set(drawn))
    else:
        keys = drawn

    read = labels.reader(data_set) if is_by_number else None
    found = (read(key)._replace(key=key) for key in keys) if read else _read(loader, keys, seconds)
    title = f"tritonsafe: reading {'labels' if read else 'samples'}"
    samples = list(
        tqdm(found, title, len(keys), file=sys.stderr, disable=bool(log.rank()), mininterval=0.5)
    )
    is_shuffled = is_by_number and any(x != sorted(x) for x in batches)
    if is_shuffled and not read:  # any can meet, whatever their shapes
        samples = [x._replace(shape=None) for x in samples]
    is_free = type(loader.batch_sampler).__name__ in _PLAIN
    return Survey(batches, samples, len(keys), bool(read), is_free, is_endless)


def samples_at(keys: list[Any], found: Survey, data_set: Any) -> list[Sample]:
    """What the survey saw of each, with the name from the data set's list if that has one."""
    seen = {repr(x.key): x for x in found.samples}
    listed = labels.look_up(data_set, keys)
    return [best_named(seen.get(repr(x.key), x), x) for x in listed]

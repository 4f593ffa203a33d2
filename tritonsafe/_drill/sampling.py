"""Learning which batches a loader's sampler can give, by drawing some of its passes."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, WeightedRandomSampler

from tritonsafe._data.samples import plain

#: These batch samplers put any samples together, apart from what the labels' shapes or their own
#: `group_ids` say.
_PLAIN = (
    *("NoneType", "BatchSampler", "AspectRatioBatchSampler", "_RepeatSampler", "YoloBatchSampler"),
    *("BatchSamplerShard", "SkipBatchSampler", "_IndexBatchSamplerWrapper", "GroupedBatchSampler"),
)

#: A sampler that repeats samples is drawn from until each has come so often on average, or for so
#: many draws in all.
_REPEATS, _MOST_DRAWS = 20, 2_000_000

#: What is assumed of a data set that has no length.
_UNKNOWN_SIZE = 10**6


class Draws(NamedTuple):
    """What a loader's sampler can give."""

    #: The loader's own batches on this rank, from several passes.
    batches: list[list[Any]]
    #: The index of each sample that it can draw.
    keys: list[Any]
    #: Whether a batch may be any samples of one group. If not, only the loader's own will do.
    may_regroup: bool
    #: How many batches a pass has, and how many are left of the running one. None if it never ends.
    length: int | None
    left: int | None
    #: Makes an index what the sampler would give, which may be a tensor or one of NumPy's.
    restore: Callable[[Any], Any]

    def without_short_batches(self) -> Draws:
        size = max(map(len, self.batches))
        return self._replace(batches=[keys for keys in self.batches if len(keys) == size])


def ranks() -> tuple[int, int]:
    """This rank, and the world size."""
    is_shared = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_shared else (0, 1)


def identity(keys: list[Any]) -> tuple[str, ...]:
    """A key that is equal for batches of the same samples."""
    return tuple(sorted(map(repr, keys)))


class _DrawnPass(NamedTuple):
    batches: list[list[Any]]
    #: Whether the sampler goes on for ever.
    never_ends: bool
    #: One index, as the sampler gave it.
    example: Any


def _one_pass(loader: DataLoader[Any], sampler: Iterable[Any], size: int) -> _DrawnPass:
    batches: list[list[Any]] = []
    count, example = 0, None
    for drawn in sampler:
        keys = list(drawn) if loader._auto_collation else [drawn]
        batches.append([*map(plain, keys)])
        count, example = count + len(keys), next(iter(keys), example)
        if count > size + 2 * len(batches[0]):
            return _DrawnPass(batches, True, example)
    return _DrawnPass(batches, False, example)


def _nested(sampler: Any) -> Iterator[Any]:
    """The sampler, and the samplers that it wraps."""
    yield sampler
    for name in ("batch_sampler", "sampler"):
        if (inner := getattr(sampler, "__dict__", {}).get(name)) is not None:
            yield from _nested(inner)


def _later_passes(loader: DataLoader[Any], size: int) -> Iterator[_DrawnPass]:
    """Some samplers shuffle only when told of a new epoch, and accelerate's skips for a resume."""
    samplers = list(_nested(loader._index_sampler))
    whole = next(x for x in samplers if type(x).__name__ != "SkipBatchSampler")
    seeded = next((x for x in samplers if hasattr(x, "set_epoch") and hasattr(x, "epoch")), None)
    now = seeded.epoch if seeded is not None else 0
    for epoch in itertools.count(now + 1):
        if seeded is not None:
            seeded.set_epoch(epoch)
        drawn = _one_pass(loader, whole, size)
        if seeded is not None:
            seeded.set_epoch(now)
        yield drawn


def _restorer(key: Any) -> Callable[[Any], Any]:
    if isinstance(key, torch.Tensor):
        return torch.tensor
    if isinstance(key, (np.generic, np.ndarray)):
        return lambda index: np.array(index)[()]
    return lambda index: index


def _weighted(loader: DataLoader[Any]) -> list[int] | None:
    """All that a sampler with weights may draw, however seldom."""
    samplers = _nested(loader._index_sampler)
    weighted = next((x for x in samplers if type(x) is WeightedRandomSampler), None)
    return None if weighted is None else weighted.weights.nonzero().flatten().tolist()


def draw(
    loader: DataLoader[Any], given: list[list[Any]], sent: list[list[Any]], unsent: Iterable[Any]
) -> Draws:
    """Draw from the loader's sampler until it has shown what it can give.

    The running pass has `given` some batches, has `sent` for others, and has the rest `unsent`.
    Those are used up first, since passes may share state.
    """
    size = len(loader.dataset) if hasattr(loader.dataset, "__len__") else _UNKNOWN_SIZE
    rest, is_endless, example = _one_pass(loader, unsent, size)
    endless_passes = (_one_pass(loader, unsent, size) for _ in itertools.count())
    later = endless_passes if is_endless else _later_passes(loader, size)
    weighted, (_, world) = _weighted(loader), ranks()
    known = itertools.chain(weighted or (), *given, *sent, *rest)
    drawn = {repr(key): key for key in known}
    passes: list[list[list[Any]]] = []
    count = 0
    for batches, never_ends, key in later:
        passes.append(batches)
        is_endless, example = is_endless or never_ends, example if key is None else key
        in_pass = {repr(key): key for batch in batches for key in batch}
        drawn.update(in_pass)
        count += sum(map(len, batches))
        has_all = len(drawn) in (size, len(in_pass)) or world > 1 or weighted
        is_enough = count >= min(_REPEATS * len(drawn), _MOST_DRAWS) or not batches
        if len(passes) > 1 and (has_all or is_enough):
            break

    is_shuffled = not {*map(identity, passes[-1])} <= {*map(identity, passes[0])}
    own = {identity(batch): batch for batch in itertools.chain(*passes, rest, sent, given) if batch}
    keys = list(drawn.values())
    if all(type(key) is int for key in keys):
        is_whole = (len(keys) + max(map(len, own), default=0)) * world > size
        is_shared_out = world > 1 and is_shuffled and is_whole and not weighted
        keys = list(range(size)) if is_shared_out else sorted(keys)
    may_regroup = is_shuffled and type(loader.batch_sampler).__name__ in _PLAIN
    length, left = (None, None) if is_endless else (len(passes[0]), len(sent) + len(rest))
    return Draws(list(own.values()), keys, may_regroup, length, left, _restorer(example))

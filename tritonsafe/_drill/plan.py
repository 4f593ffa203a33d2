"""Choosing a loader's worst batches, among those that it could really give."""

from __future__ import annotations

import itertools
import statistics
from typing import Any, Callable, Iterable, NamedTuple

from tritonsafe._data import boxes
from tritonsafe._data.inputs import HAS_NAN
from tritonsafe._drill.sampling import Draws, identity
from tritonsafe._drill.survey import UNREADABLE, SampleTable, Seen

ORDINARY, _ONE_RANK_EMPTY = "ordinary", "one rank empty"


class Batch(NamedTuple):
    kinds: list[str]
    keys: list[Any]


class Kind(NamedTuple):
    """One way in which a batch can be hard, such as crowded or empty."""

    #: How bad a sample is. None means that it is not of this kind.
    badness: Callable[[Seen], int | None]
    #: Whether the worst sample is enough. The rest of its batch is then ordinary.
    needs_one: bool = False


def _having(fault: str) -> Kind:
    return Kind(lambda seen: 0 if fault in seen.faults else None)


def _highest_class(seen: Seen) -> int | None:
    return seen.sample.classes[1] if seen.sample.classes else None


def _negative_class(seen: Seen) -> int | None:
    lowest, _ = seen.sample.classes or (0, 0)
    return -lowest if lowest < 0 else None


def _emptiness(seen: Seen) -> int | None:
    return 0 if seen.sample.objects == 0 else None


_HIGHEST_CLASS = Kind(_highest_class, needs_one=True)
_NEGATIVE_CLASS = Kind(_negative_class, needs_one=True)

#: No loader has more rows than this, apart from its first.
MOST_BATCHES = 16


class _Chooser:
    def __init__(self, draws: Draws, table: SampleTable) -> None:
        self.draws, self.table = draws, table
        self.size = max(map(len, draws.batches))
        self.last = min(draws.batches, key=len)
        sound = [x for x in table.samples.values() if not x.faults and x.sample.objects != 0]
        usual = statistics.median([x.sample.pixels or 0 for x in sound] or [0])
        #: What fills a batch up. The least likely to fail come first.
        self.ordinary = sorted(
            sound, key=lambda x: (abs((x.sample.pixels or 0) - usual), x.sample.objects or 0)
        )

    def score(self, kind: Kind, keys: list[Any]) -> list[int]:
        """How bad a batch's samples are, the worst first, so that scores compare as lists."""
        scores = [x for x in map(kind.badness, self.table.at(keys)) if x is not None]
        return sorted(scores, reverse=True)[: 1 if kind.needs_one else None]

    def kinds_of_sample(self) -> dict[str, Kind]:
        return {
            "unreadable": _having(UNREADABLE),
            "NaN boxes": _having(boxes.NOT_FINITE),
            "NaN inputs": _having(HAS_NAN),
            "boxes with no area": _having(boxes.NO_AREA),
            "inverted boxes": _having(boxes.INVERTED),
            "highest class id": _HIGHEST_CLASS,
            "next highest class id": self.next_worst(_HIGHEST_CLASS, least_gap=2),
            "negative class id": _NEGATIVE_CLASS,
            "next negative class id": self.next_worst(_NEGATIVE_CLASS, least_gap=1),
            "some empty": Kind(_emptiness, needs_one=True),
        }

    def kinds_of_size(self) -> dict[str, Kind]:
        kinds = {}
        if len({x.sample.pixels for x in self.table.samples.values()} - {None}) > 1:
            kinds["smallest images"] = Kind(lambda x: -x.sample.pixels if x.sample.pixels else None)
            kinds["largest images"] = Kind(lambda x: x.sample.pixels or None)
        return {**kinds, "most crowded": Kind(lambda x: x.sample.objects or None)}

    def next_worst(self, kind: Kind, least_gap: int) -> Kind:
        """The kind for the second worst id, since the loss may ignore the worst, as 255 or -100."""
        ids = sorted({x for x in map(kind.badness, self.table.samples.values()) if x is not None})
        wanted = ids[-2:-1] if ids[1:] and ids[-1] - ids[-2] >= least_gap else []
        return Kind(lambda seen: 0 if kind.badness(seen) in wanted else None, needs_one=True)

    def ranked(self, kind: Kind) -> list[Seen]:
        scored = [x for x in self.table.samples.values() if kind.badness(x) is not None]
        return sorted(scored, key=lambda x: -(kind.badness(x) or 0))

    def worst(self, kind: Kind) -> list[Any] | None:
        if not (ranked := self.ranked(kind)):
            return None
        bad = ranked[:1] if kind.needs_one else ranked
        alike = _alike(bad[0], itertools.chain(bad, self.ordinary), self.size)
        if self.draws.may_regroup and len(alike) == self.size:
            return alike
        own = max(self.draws.batches, key=lambda keys: self.score(kind, keys))
        return own if self.score(kind, own) else None

    def last_batch(self) -> list[Any] | None:
        """A batch as short as the shortest that the sampler gives, if that is not full."""
        return self.plain_batch(len(self.last)) if len(self.last) < self.size else None

    def plain_batch(self, count: int) -> list[Any]:
        """A batch of `count` ordinary samples. One of the loader's own must have that size."""
        alike = _alike(self.ordinary[0], self.ordinary, count) if self.ordinary else []
        if self.draws.may_regroup and len(alike) == count:
            return alike
        return next(keys for keys in self.draws.batches if len(keys) == count)

    def empty(self, rank_count: int) -> list[Any] | None:
        """A batch with no objects, if there are enough such images for so many ranks."""
        empties = self.ranked(Kind(_emptiness))
        if not self.draws.may_regroup:
            own = (x for x in self.draws.batches if len(self.score(Kind(_emptiness), x)) == len(x))
            return max(own, key=len, default=None)
        groups = {x.sample.shape: x for x in empties}.values()
        most = max(
            (_alike(x, empties, self.size * rank_count) for x in groups), key=len, default=[]
        )
        sizes = (x for x in (self.size, len(self.last)) if x * rank_count <= len(most))
        return most[: next(sizes, 0)] or None


def _alike(first: Seen, others: Iterable[Seen], count: int) -> list[Any]:
    """The indices of up to so many different samples of one group."""
    keys: dict[str, Any] = {}
    for sample, *_ in others:
        if sample.shape == first.sample.shape:
            keys[repr(sample.key)] = sample.key
        if len(keys) == count:
            break
    return list(keys.values())


def choose(
    draws: Draws, table: SampleTable, first: list[Any], rank: int = 0, world: int = 1
) -> list[Batch]:
    """The batches to run, starting with the job's own `first` and the kinds that it has tried.

    Faulty samples come early, so that they do not pass their blame to a batch of another kind.
    """
    chooser = _Chooser(draws, table)

    def worst(kind: Kind) -> list[Any] | None:
        keys = chooser.worst(kind)
        is_tried = keys and chooser.score(kind, first) >= chooser.score(kind, keys)
        return first if is_tried else keys

    of_samples = {name: worst(kind) for name, kind in chooser.kinds_of_sample().items()}
    of_batches = {"last batch": chooser.last_batch(), "all empty": chooser.empty(world)}
    of_size = {name: worst(kind) for name, kind in chooser.kinds_of_size().items()}
    chosen = {**of_samples, **of_batches, **of_size}
    if world > 1:  # the ranks take these in the same steps, so they come before any that may differ
        empty = chooser.empty(1)
        if empty and rank != world - 1:
            empty = chooser.plain_batch(len(empty))
        chosen = {**of_batches, _ONE_RANK_EMPTY: empty, **of_samples, **of_size}
    merged: dict[object, Batch] = {identity(first): Batch([], first)}
    for name, keys in chosen.items():
        if keys:
            stays_apart = name == _ONE_RANK_EMPTY and draws.may_regroup  # on every rank alike
            batch = merged.setdefault(name if stays_apart else identity(keys), Batch([], keys))
            batch.kinds.append(name)
    return list(merged.values())

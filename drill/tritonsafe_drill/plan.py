"""Choosing a loader's worst batches."""

from __future__ import annotations

import itertools
from typing import Any, Callable, NamedTuple

from tritonsafe_drill.survey import Survey
from tritonsafe_plugins._loading.samples import Sample

ORDINARY = "ordinary"


class Batch(NamedTuple):
    kinds: list[str]
    keys: list[Any]


def _emptiness(sample: Sample) -> int | None:
    return 0 if sample.objects == 0 else None


#: For each kind, how bad a sample is. None leaves it out.
_BADNESS: dict[str, Callable[[Sample], Any]] = {
    "most crowded": lambda x: x.objects or None,
    "highest class id": lambda x: x.classes and x.classes[1],
    "negative class id": lambda x: -x.classes[0] if x.classes and x.classes[0] < 0 else None,
    "largest images": lambda x: x.pixels or None,
    "smallest images": lambda x: -x.pixels if x.pixels else None,
    "all empty": _emptiness,
    "unreadable": lambda x: 0 if x.error else None,
}


def _worst(found: Survey, badness: Callable[[Sample], Any], is_rare: bool) -> list[Any] | None:
    """A batch of the worst sample and those next to it. With `is_rare`, it repeats the few."""
    scores = {id(x): score for x in found.samples if (score := badness(x)) is not None}
    ranked = sorted((x for x in found.samples if id(x) in scores), key=lambda x: -scores[id(x)])
    if not ranked:
        return None
    size, first = max(map(len, found.batches)), ranked[0]
    own = next((batch for batch in found.batches if first.key in batch), None)
    others = [] if is_rare else [x for x in found.samples if id(x) not in scores and not x.error]
    alike = [x.key for x in (*ranked, *others) if x.shape == first.shape][:size]
    if own and not (found.is_free and (is_rare or len(alike) == size)):
        return own
    return list(itertools.islice(itertools.cycle(alike if found.is_free else alike[:1]), size))


def choose(found: Survey, rank: int, world: int) -> list[Batch]:
    """Every rank must take as many steps, so with several none is left out or merged."""
    chosen = {
        kind: _worst(found, badness, is_rare=kind in ("all empty", "unreadable"))
        for kind, badness in _BADNESS.items()
    }
    if world > 1:
        empty, crowded = chosen["all empty"], chosen["most crowded"]
        chosen["one rank empty"] = empty and (empty if rank == world - 1 else crowded)
        usual = found.batches[0]
        return [
            Batch([kind], keys) if keys else Batch([ORDINARY], usual)
            for kind, keys in chosen.items()
        ]
    merged: dict[str, Batch] = {}
    for kind, keys in chosen.items():
        if keys:
            merged.setdefault(identity(keys), Batch([], keys)).kinds.append(kind)
    return list(merged.values())


def identity(keys: list[Any]) -> str:
    return repr(sorted(map(repr, keys)))

"""The loader gives every polygon the same number of points. Ours does many polygons at once.

Where the new points lie along an outline depends only on its number of corners, so that is
worked out once. Each coordinate is then `np.interp`'s `slope * fraction + start`, in doubles.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
import torch

from tritonsafe.experimental import Call, KnownCode, Recognizer, Runner, Traits
from tritonsafe_plugins.common.memory import Array
from tritonsafe_plugins.ultralytics.outlines import DOUBLES, FLOATS, blocks, has_negative_zero

#: Stock is as quick for fewer polygons.
_FEWEST = 4

#: The loader asks for more only to suit an image's longest polygon, so such lengths seldom recur.
_USUAL_LENGTH = 1000

#: Traits: the corners are among the new points, and a polygon of the right length is left alone.
_KEEPS_CORNERS, _SKIPS = "keeps_corners", "skips"


@dataclass(eq=False)
class ResampleCall(Call):
    """`resample_segments`, which puts its results in the list that it is given."""

    op = "resample_polygons"

    #: Each is `(corners, 2)`.
    polygons: list[Array]
    #: The number of points that each is to have.
    length: int

    def stock(self) -> Any:
        return self.function(list(self.polygons), self.length)

    def peak_bytes(self) -> float:
        return 8 * len(self.polygons) * self.length

    def describe(self) -> str:
        return f"{len(self.polygons):,} polygons of {self.length:,} points"

    def box_count(self) -> int:
        return len(self.polygons)

    def comparable(self, result: Any) -> list[torch.Tensor]:
        return [torch.tensor(x) for x in result]

    def tensors(self) -> list[torch.Tensor]:
        return []


def _saves_work(corners: list[int], length: int) -> bool:
    """Ours is the quicker for each new point, but not for each corner or each number of them."""
    points = len(corners) * length
    return sum(corners) < points and 2 * sum(set(corners)) < points


def read(function: FunctionType, polygons: Any, length: Any) -> ResampleCall | None:
    if type(polygons) is not list or len(polygons) < _FEWEST or type(length) is not int:
        return None
    is_usual = all(
        type(x) is np.ndarray and x.shape[1:] == (2,) and x.size and x.dtype in FLOATS
        for x in polygons
    )
    if not (is_usual and _saves_work([len(x) for x in polygons], length)):
        return None
    return ResampleCall(function, None, polygons, length)


def in_place(runner: Runner[ResampleCall], call: ResampleCall, _: Callable[[], Any]) -> Any:
    """The caller's list changes last, so stock can follow ours, to take over or to verify it."""
    call.polygons[:] = runner.run(call)
    return call.polygons


class _Places(NamedTuple):
    """Of the new points on a closed outline, whose last corner is its first again."""

    #: `(length,)`, in which corner `i` is at `i`.
    along: Array
    #: `(length,)`: how far each is from the corner before it to the next.
    fractions: Array
    #: `(corners,)`: how many follow each corner.
    counts: Array


def _places(corners: int, length: int, keeps_corners: bool) -> _Places:
    kept = np.arange(corners if keeps_corners and corners < length else 0)
    along = np.concatenate([np.linspace(0, corners - 1, length - len(kept)), kept])
    along.sort(kind="stable")
    before = along.astype(np.intp)
    return _Places(along, along - before, np.bincount(before, minlength=corners))


_usual_places = functools.lru_cache(maxsize=512)(_places)


@functools.lru_cache(maxsize=None)
def _interp_rounds_twice() -> bool:
    """On ARM, NumPy is compiled to multiply and add in one step, which no ufunc does."""
    fractions, start, end = np.linspace(0, 1, 64, endpoint=False) / 1.1, -0.3, 0.4
    found = np.interp(fractions, [0, 1], [start, end])
    return np.array_equal(found, (end - start) * fractions + start)


def _interpolate(closed: Array, places: list[_Places], out: Array) -> None:
    """From the `(corners, 2)` outlines, one after another, into `(polygons, 2, length)`."""
    starts = closed.T.astype(np.float64, order="C")
    # The slope from one polygon to the next is only ever multiplied by zero.
    slopes = np.zeros_like(starts)
    np.subtract(starts[:, 1:], starts[:, :-1], out=slopes[:, :-1])
    counts = np.concatenate([x.counts for x in places])
    fractions = np.concatenate([x.fractions for x in places])
    for axis in range(2):
        points = slopes[axis].repeat(counts)
        points *= fractions
        points += starts[axis].repeat(counts)
        out[:, axis] = points.reshape(len(out), -1)


def _interpolate_each(closed: Array, places: list[_Places], out: Array) -> None:
    """The same by `np.interp` itself, which is slower."""
    end = 0
    for polygon, (along, _, counts) in zip(out, places):
        start, end, corners = end, end + len(counts), np.arange(len(counts), dtype=np.float64)
        for axis in range(2):
            polygon[axis] = np.interp(along, corners, closed[start:end, axis])


def _is_plain(closed: Array) -> bool:
    """A corner keeps its bits in `np.interp`, but -0.0 or infinity would not in our sum."""
    return bool(np.abs(closed).max() < 1e30) and not has_negative_zero(closed)


def resample(call: ResampleCall, traits: Traits) -> list[Array]:
    """Each is `(length, 2)`, and has its xs together in memory as stock's have."""
    result, length, keeps_corners = list(call.polygons), call.length, _KEEPS_CORNERS in traits
    changed = [i for i, x in enumerate(result) if len(x) != length or _SKIPS not in traits]
    places_of = _usual_places if length <= _USUAL_LENGTH else functools.lru_cache(None)(_places)
    for block in blocks(len(changed), length):
        polygons = [result[i] for i in changed[block]]
        places = [places_of(len(x) + 1, length, keeps_corners) for x in polygons]
        points = np.empty((len(polygons), 2, length), "f8" if DOUBLES in traits else "f4")
        closed = np.concatenate([part for x in polygons for part in (x, x[:1])])
        is_the_same = _interp_rounds_twice() and _is_plain(closed)
        (_interpolate if is_the_same else _interpolate_each)(closed, places, points)
        for index, polygon in zip(changed[block], points.swapaxes(1, 2)):
            result[index] = polygon
    return result


def _probes(call: ResampleCall, _: Traits, __: torch.device) -> Iterator[ResampleCall]:
    """With fewer corners than points, as many, and more."""
    chance = np.random.RandomState(0)
    polygons = [chance.rand(x, 2).astype(np.float32) for x in (1, 3, 4, 17, 18, 19, 20, 21, 45)]
    yield replace(call, polygons=polygons, length=20)


RECOGNIZER: Recognizer[ResampleCall] = Recognizer(
    known=KnownCode(__name__, "resampling"),
    rule_sets=lambda _: [
        {"target": x} for x in ([_KEEPS_CORNERS, _SKIPS], [_KEEPS_CORNERS], [], [DOUBLES])
    ],
    probes=_probes,
)

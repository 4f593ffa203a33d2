"""COCO's two forms of run lengths, from the pixels at which runs start.

A mask is read down one column after another. Its first run is of zeros, and may be empty.
"""

from __future__ import annotations

from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Sequence

import numpy as np
from numpy.typing import NDArray

Encoded = List[Dict[str, Any]]

#: Runs are compressed about this many at a time, which stay in the cache.
RUNS_AT_ONCE = 2**16


class Starts(NamedTuple):
    """Where the runs of some masks start, apart from each mask's first."""

    #: `(runs,)`, one mask after another. A pixel's position is `column * height + row`.
    positions: NDArray[Any]
    #: `(masks,)`: how many of those each mask has.
    counts: NDArray[Any]


def groups(before: NDArray[Any], most: int) -> Iterator[tuple[int, int]]:
    """Ranges of masks that have up to `most` runs, or are one mask.

    `before` is `(masks + 1,)`: the runs before each mask, and then all of them.
    """
    first = 0
    while first < len(before) - 1:
        end = max(first + 1, int(np.searchsorted(before, before[first] + most, "right")) - 1)
        yield first, end
        first = end


def encoded(pieces: Iterable[Starts], size: Sequence[int], compressed: bool) -> Encoded:
    """A dict for each mask of each piece. `size` is their height and width."""
    height, width = size
    result = []
    for starts in _in_small_pieces(pieces):
        lengths, firsts = _lengths(starts, height * width)
        counts, firsts = _compressed(lengths, firsts) if compressed else (lengths.tolist(), firsts)
        bounds = [*firsts.tolist(), len(counts)]
        for first, end in zip(bounds, bounds[1:]):
            result.append({"size": [height, width], "counts": counts[first:end]})
    return result


def _in_small_pieces(pieces: Iterable[Starts]) -> Iterator[Starts]:
    for positions, counts in pieces:
        before = np.concatenate([[0], np.cumsum(counts)])
        for first, end in groups(before, RUNS_AT_ONCE):
            yield Starts(positions[before[first] : before[end]], counts[first:end])


def _lengths(starts: Starts, pixels: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The length of every run, and the place among them of each mask's first."""
    ends = np.empty(len(starts.positions) + len(starts.counts), np.int32)
    lasts = np.cumsum(starts.counts + 1) - 1
    is_start = np.ones(len(ends), np.bool_)
    is_start[lasts] = False
    ends[is_start], ends[lasts] = starts.positions, pixels

    lengths, firsts = ends.copy(), lasts - starts.counts
    lengths[1:] -= ends[:-1]
    lengths[firsts] = ends[firsts]
    return lengths, firsts


def _compressed(lengths: NDArray[Any], firsts: NDArray[Any]) -> tuple[bytes, NDArray[Any]]:
    """The characters of all the masks, and the place among them of each mask's first.

    From a mask's fourth run on, COCO stores the difference from the run before last.
    """
    numbers = lengths.copy()
    numbers[2:] -= lengths[:-2]
    leading = np.minimum(firsts[:, None] + np.arange(3), len(lengths) - 1)
    numbers[leading] = lengths[leading]

    characters, owners = _lowest_characters(numbers)
    further, places, offsets = [], [], firsts.copy()
    numbers = numbers[owners] >> 5
    while len(owners):
        own, longer = _lowest_characters(numbers)
        further.append(own)
        places.append(owners + 1)
        offsets += np.searchsorted(owners, firsts)
        numbers, owners = numbers[longer] >> 5, owners[longer]
    if further:  # those that go in at one place keep their order
        characters = np.insert(characters, np.concatenate(places), np.concatenate(further))
    return characters.tobytes(), offsets


def _lowest_characters(numbers: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The first character of each signed number, and the places of those that need more.

    A character is `"0"` plus five bits of the number, plus 32 if another follows.
    """
    longer = np.flatnonzero((numbers < -16) | (numbers > 15))
    characters = (numbers.astype(np.uint8) & 31) + ord("0")
    characters[longer] += 32
    return characters, longer

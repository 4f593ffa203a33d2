"""What `-1` means in the new shape of a tensor with no elements."""

from __future__ import annotations

import math
from typing import Sequence


def is_ambiguous(before: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether every value of the `-1` would do, which is when torch refuses to choose one."""
    return 0 in before and 0 in shape and [size for size in shape if size < 0] == [-1]


def cancel_zeros(
    before: Sequence[int], shape: Sequence[int], like: tuple[Sequence[int], Sequence[int]]
) -> int | None:
    """The `-1` that is left when the axes which are 0 in `like` are dropped from both shapes."""
    if (len(before), len(shape)) != tuple(map(len, like)) or like[0].count(0) != like[1].count(0):
        return None
    have = math.prod(size for size, empty in zip(before, like[0]) if empty != 0)
    known = math.prod(size for size, empty in zip(shape, like[1]) if empty > 0)
    return have // known if known and have % known == 0 else None


def with_minus_one_as(shape: Sequence[int], value: int) -> tuple[int, ...]:
    return tuple(value if size == -1 else size for size in shape)

"""What `-1` means in the new shape of a tensor with no elements."""

from __future__ import annotations

import math
from typing import Sequence


def is_ambiguous(before: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether every value of the `-1` would do, which is when torch refuses to choose one."""
    return 0 in before and 0 in shape and [size for size in shape if size < 0] == [-1]


def axis_of_minus_one(shape: Sequence[object]) -> int | None:
    for axis, size in enumerate(shape):
        # A size may be a tensor, and comparing that would wait for its device.
        if type(size) is int and size == -1:
            return axis
    return None


def cancel_zeros(before: Sequence[int], shape: Sequence[int]) -> int | None:
    """The `-1` that is left when the zeros are dropped from both shapes, if they have as many."""
    have, known = (math.prod(size for size in sizes if size > 0) for sizes in (before, shape))
    return have // known if before.count(0) == shape.count(0) and have % known == 0 else None


def with_minus_one_as(shape: Sequence[int], value: int) -> tuple[int, ...]:
    return tuple(value if size == -1 else size for size in shape)

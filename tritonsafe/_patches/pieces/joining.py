"""Writing each piece into one result, and checking that the rows do not depend on each other.

A *sample* of rows from all over the call runs first. Whatever in a piece's result has another
length than in the sample's is joined along that axis, and the rest must be equal. Each sampled row
must also come out of its own piece as it came out of the sample.
"""

from __future__ import annotations

import copy
import math
from typing import Any, Callable, Container

import numpy as np
import torch
from torch import Tensor

from tritonsafe._dispatch import random_state
from tritonsafe._dispatch.memory import is_safe_to_try
from tritonsafe._errors import Mismatch, add_note
from tritonsafe._patches.pieces.chunking import run_in_pieces, safe_length, split_rows
from tritonsafe._patches.pieces.rows import Rows, take_rows
from tritonsafe._reporting import images
from tritonsafe_kernels.errors import is_out_of_memory

#: The rows that are checked. If they would not fit at once, they are several samples.
_SAMPLED = 12

_DEPENDENT = "its rows depend on each other, so pieces would give another result"


def join_pieces(
    part: Callable[[Rows], Any],
    count: int,
    row_bytes: float,
    device: torch.device,
    least: int = 1,
    advice: str = "",
    avoid: Container[int] = (),
) -> Any:
    """The result for all `count` rows, from `part(rows)` for each piece.

    No piece has fewer rows than `least`, or a length to `avoid`. `advice` says what the user can
    change if the result itself does not fit.

    A piece may have one row, since the first and last rows are always sampled, and so a piece of
    each length is checked.
    """

    def attempt(most: int) -> Any:
        return _Joining(count, split_rows(count, most, least, avoid), least, advice, avoid).run(
            part
        )

    return run_in_pieces(attempt, count // 2, row_bytes, device)


class _Joining:
    def __init__(
        self, count: int, pieces: list[slice], least: int, advice: str, avoid: Container[int]
    ) -> None:
        self.count, self.pieces, self.advice = count, pieces, advice
        sizes = {piece.stop - piece.start for piece in pieces}
        size = max(2, least, min(_SAMPLED, min(sizes) - 1))
        size = safe_length(size, sizes)
        size = next((x for x in range(size, count) if x not in sizes and x not in avoid), size)
        if size >= count or len(pieces) < 2:
            raise Mismatch("it has too few rows to take apart")
        several = min(math.ceil(_SAMPLED / size), count // size)
        spread = [(count - 1) * place // (size * several - 1) for place in range(size * several)]
        self.samples = [spread[first::several] for first in range(several)]
        #: The rows of the sample that is being compared.
        self.sampled = self.samples[0]

    def run(self, part: Callable[[Rows], Any]) -> Any:
        with random_state.undone() as drawn:
            first, *others = map(part, self.samples)
        if drawn:
            raise Mismatch("it draws random numbers, so pieces would give another result")
        whole = None
        for rows in self.pieces:
            whole = self._add(whole, part(rows), first, rows)
        for sampled, sample in zip(self.samples[1:], others):
            self.sampled = sampled
            self._add(None, whole, sample, slice(0, self.count))
        return whole

    def _add(self, whole: Any, piece: Any, sample: Any, rows: slice) -> Any:
        """`whole` is None for the first piece."""
        if piece is sample:
            return piece
        if type(piece) is not type(sample):
            raise Mismatch(_DEPENDENT)
        if isinstance(piece, (Tensor, np.ndarray)):
            return self._add_array(whole, piece, sample, rows)
        if isinstance(piece, list) and len(piece) != len(sample):
            self._require_a_row_each(len(piece), len(sample), rows)
            for here, there in zip(*self._shared(rows)):
                self._add(None, piece[here], sample[there], rows)
            return [*(whole or ()), *piece]
        if isinstance(piece, (list, tuple)) and len(piece) == len(sample):
            wholes = whole or [None] * len(piece)
            items = (self._add(*three, rows) for three in zip(wholes, piece, sample))
            return getattr(piece, "_make", type(piece))(items)
        if isinstance(piece, dict) and piece.keys() == sample.keys():
            whole = copy.copy(piece) if whole is None else whole
            for key, value in piece.items():
                before = whole[key] if rows.start else None
                whole[key] = self._add(before, value, sample[key], rows)
            return whole
        if getattr(piece, "__dict__", None):
            fields = self._add(
                None if whole is None else vars(whole), vars(piece), vars(sample), rows
            )
            whole = copy.copy(piece) if whole is None else whole
            vars(whole).update(fields)
            return whole
        if isinstance(piece, (tuple, dict)) or piece != sample:
            raise Mismatch(_DEPENDENT)
        return piece

    def _add_array(self, whole: Any, piece: Any, sample: Any, rows: slice) -> Any:
        axes = [axis for axis, (a, b) in enumerate(zip(piece.shape, sample.shape)) if a != b]
        if not axes:
            _require_close(piece, sample)
            return piece
        axis = axes[0]
        self._require_a_row_each(piece.shape[axis], sample.shape[axis], rows)
        here, there = self._shared(rows)
        for a, b in zip(here, there):
            _require_close(
                take_rows(piece, slice(a, a + 1), axis), take_rows(sample, slice(b, b + 1), axis)
            )
        if piece.shape[axis] == self.count:  # it is only being compared
            return piece
        if whole is None:
            shape = (*piece.shape[:axis], self.count, *piece.shape[axis + 1 :])
            whole = allocate_result(shape, piece, self.count, self.advice)
        place = (*[slice(None)] * axis, rows)
        if (whole[place].shape, whole.dtype) != (piece.shape, piece.dtype):
            raise Mismatch(_DEPENDENT)
        whole[place] = piece
        return whole

    def _shared(self, rows: slice) -> tuple[list[int], list[int]]:
        """The places, in this piece and in the sample, of the rows that are in both."""
        there = [place for place, row in enumerate(self.sampled) if rows.start <= row < rows.stop]
        return [self.sampled[place] - rows.start for place in there], there

    def _require_a_row_each(self, of_piece: int, of_sample: int, rows: slice) -> None:
        if (of_piece, of_sample) != (rows.stop - rows.start, len(self.sampled)):
            raise Mismatch("its result does not have a row for each row that it is given")


def allocate_result(shape: tuple[int, ...], like: Any, boxes: int, advice: str) -> Any:
    """An unfilled result. If it does not fit, the error names the image that has about `boxes`."""
    is_tensor = isinstance(like, Tensor)
    size = math.prod(shape) * (like.element_size() if is_tensor else like.itemsize)
    device = like.device if is_tensor else torch.device("cpu")
    try:
        if not is_safe_to_try(size, device):
            raise RuntimeError("out of memory")
        return like.new_empty(shape) if is_tensor else np.empty(shape, like.dtype)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            add_note(
                error,
                f"the result itself does not fit: {shape} of {like.dtype} takes "
                f"{size / 1e6:,.0f} MB on {device}{images.listed(images.find(boxes))}. "
                f"{advice or 'Pass fewer rows at a time'}.",
            )
        raise


def _require_close(found: Any, expected: Any) -> None:
    """A product of matrices rounds by its shape, which a threshold turns into a few pixels."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(_DEPENDENT)
    if bool((found == expected).all()):
        return
    is_rough = torch.is_autocast_enabled() or "float16" in str(found.dtype)
    a, b = (
        (x.detach() if isinstance(x, Tensor) else torch.tensor(x.astype(float)))
        .float()
        .nan_to_num()
        for x in (found, expected)
    )
    share = 2e-2 if is_rough else 1e-4
    is_float = "float" in str(found.dtype)
    differing = ((a - b).abs() > (share * b.abs().max() if is_float else 0)).sum()
    if differing > _flips(b, share):
        raise Mismatch(_DEPENDENT)


def _flips(row: Tensor, share: float) -> float:
    """How many values may be on the other side of a threshold. None may in a small row."""
    return min(row.numel() * share, 2 + 10 * share * int(row.count_nonzero()))

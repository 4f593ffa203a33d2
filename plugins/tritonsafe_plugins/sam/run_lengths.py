"""`mask_to_rle_pytorch`: the lengths of each mask's runs, down one column after another."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Dict, List

import numpy as np
import torch
from torch import Tensor

import tritonsafe
from tritonsafe.experimental import (
    Call,
    KnownCode,
    Recognizer,
    Traits,
    limits,
    map_pieces,
    risky_lengths,
    scratch_bytes,
    stock_on_piece,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.memory import Array

Encoded = List[Dict[str, Any]]

_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

#: At worst: a pixel's flag, the flag's transposed copy, and its position.
_BYTES_PER_PIXEL = 10

#: On a CPU, a piece of this many pixels is still in the cache when it is searched.
_CACHED_PIXELS = 2**22

#: Where more of the pixels than this start a run, transposing them all is quicker than sorting.
_MOST_TO_SORT = 1 / 50

#: That share is estimated from one row in so many.
_SAMPLED_ROW = 31


@dataclass(eq=False)
class EncodingCall(Call):
    op = "mask_to_rle"

    #: `(masks, height, width)`.
    masks: Tensor

    def stock(self) -> Any:
        return self.function(self.masks)

    def peak_bytes(self) -> float:
        """A transposed copy and its differences. Their search is what has a limit."""
        masks = self.masks
        has_limit = masks.device.type != "cpu" and limits.GPU_SEARCH_HAS_LIMIT
        if has_limit and masks.numel() - len(masks) >= limits.INT_MAX:
            return math.inf
        return 2 * masks.numel() * masks.element_size()

    def describe(self) -> str:
        return str(tuple(self.masks.shape))


def read(function: FunctionType, masks: Any, /, *rest: Any, **options: Any) -> EncodingCall | None:
    if rest or options or not isinstance(masks, Tensor) or masks.dim() != 3:
        return None
    return EncodingCall(function, None, masks)


def encode(call: EncodingCall, _: Traits) -> Encoded:
    masks = call.masks
    if masks.dtype not in _DTYPES:
        raise Mismatch(f"the masks are {masks.dtype}")
    pixels = scratch_bytes() // _BYTES_PER_PIXEL
    if masks.device.type == "cpu":
        pixels = min(pixels, _CACHED_PIXELS)
    chunks = masks.split(max(1, pixels // math.prod(masks.shape[1:])))
    return [rle for some in chunks for rle in _encode(some)]


def encode_by_masks(call: EncodingCall) -> Encoded:
    """The stock code on some masks at a time."""
    masks = call.masks

    def of_masks(rows: slice) -> Any:
        return stock_on_piece(replace(call, masks=masks[rows]))

    mask_bytes = 2 * masks[0].numel() * masks.element_size()
    pieces = map_pieces(of_masks, len(masks), mask_bytes, masks.device, risky_lengths(masks))
    return [rle for piece in pieces for rle in piece]


def _probes(call: EncodingCall, _: Traits, __: torch.device) -> list[EncodingCall]:
    """Runs that start at each edge, and that go on from one column or mask to the next."""
    masks = torch.zeros(6, 63, 59, dtype=torch.bool, device="cpu")
    masks[1] = masks[2, 0, 0] = masks[2, -1, -1] = masks[3, :, 4:6] = True
    masks[4, -2:, 7] = masks[4, :3, 8] = masks[5, 0, -1] = True
    values = torch.arange(60, device="cpu").view(3, 5, 4) ** 2 % 7
    return [replace(call, masks=x) for x in (masks, values > 1, values)]


RECOGNIZER = Recognizer(known=KnownCode(__name__, "encoder"), probes=_probes)


def _encode(masks: Tensor) -> Encoded:
    """The run lengths of each of `(masks, height, width)`."""
    count, height, width = masks.shape
    starts = _positions(_starts_a_run(masks))
    origins = np.arange(count + 1, dtype=np.int64) * (height * width)
    encoded = []
    for number, own in enumerate(np.split(starts, np.searchsorted(starts, origins[1:-1]))):
        # A mask begins with a run of zeros, which is empty if its first pixel starts another.
        lengths = np.diff(own, prepend=origins[number], append=origins[number + 1])
        encoded.append({"size": [height, width], "counts": lengths.tolist()})
    return encoded


def _starts_a_run(masks: Tensor) -> Tensor:
    """Whether each pixel differs from the one before it in column order, or the first from 0.

    Both are `(masks, height, width)`.
    """
    flags = torch.empty_like(masks, dtype=torch.bool)
    torch.ne(masks[:, 1:], masks[:, :-1], out=flags[:, 1:])
    torch.ne(masks[:, 0, 1:], masks[:, -1, :-1], out=flags[:, 0, 1:])
    flags[:, 0, 0] = masks[:, 0, 0]
    return flags


def _positions(flags: Tensor) -> Array:
    """Where `flags` is set, counted in order of mask, column and row.

    `flags` is `(masks, height, width)`.
    """
    by_column = flags.transpose(1, 2)
    if flags.device.type != "cpu":
        return tritonsafe.nonzero(by_column.flatten())[:, 0].cpu().numpy()
    sample = flags.numpy()[:, ::_SAMPLED_ROW]
    if not flags.is_contiguous() or np.count_nonzero(sample) > _MOST_TO_SORT * sample.size:
        return np.flatnonzero(by_column.flatten().numpy())
    mask, row, column = np.unravel_index(_search_by_words(flags.flatten().numpy()), flags.shape)
    return np.sort(np.ravel_multi_index((mask, column, row), by_column.shape))


def _search_by_words(flags: Array) -> Array:
    """`np.flatnonzero` for sparse flags. torch's threads first pass over them, eight at a time."""
    end = len(flags) // 8 * 8
    words = flags[:end].view(np.int64)
    occupied = np.flatnonzero(torch.from_numpy(words).bool().numpy())
    word, byte = np.divmod(np.flatnonzero(words[occupied].view(np.bool_)), 8)
    return np.concatenate([occupied[word] * 8 + byte, np.flatnonzero(flags[end:]) + end])

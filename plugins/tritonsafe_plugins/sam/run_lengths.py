"""`mask_to_rle_pytorch`: the lengths of each mask's runs, down one column after another."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Dict, Iterator, List

import numpy as np
import torch
from torch import Tensor

import tritonsafe
from tritonsafe._dispatch.limits import GPU_SEARCH_HAS_LIMIT, INT_MAX
from tritonsafe._patches.pieces.chunking import risky_lengths, runs
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.adapter import Adapter

if TYPE_CHECKING:
    from numpy.typing import NDArray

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


class Encoding(Adapter):
    op = "mask_to_rle"

    def stock(self, masks: Tensor) -> Any:
        return self.method(masks)

    def stock_bytes(self, masks: Tensor) -> float:
        """A transposed copy and its differences. Their search is what has a limit."""
        has_limit = masks.device.type != "cpu" and GPU_SEARCH_HAS_LIMIT
        if has_limit and masks.numel() - len(masks) >= INT_MAX:
            return math.inf
        return 2 * masks.numel() * masks.element_size()

    def probes(self) -> Iterator[tuple[Tensor]]:
        """Runs that start at each edge, and that go on from one column or mask to the next."""
        masks = torch.zeros(6, 63, 59, dtype=torch.bool, device="cpu")
        masks[1] = masks[2, 0, 0] = masks[2, -1, -1] = masks[3, :, 4:6] = True
        masks[4, -2:, 7] = masks[4, :3, 8] = masks[5, 0, -1] = True
        yield (masks,)
        values = torch.arange(60, device="cpu").view(3, 5, 4) ** 2 % 7
        yield (values > 1,)
        yield (values,)

    def ours(self, masks: Tensor) -> Encoded:
        if masks.dtype not in _DTYPES:
            raise Mismatch(f"the masks are {masks.dtype}")
        pixels = self.scratch // _BYTES_PER_PIXEL
        if masks.device.type == "cpu":
            pixels = min(pixels, _CACHED_PIXELS)
        return [rle for some in _pieces(masks, pixels) for rle in _encode(some)]

    def in_pieces(self, stock: Any, scratch: int, masks: Tensor) -> Encoded:
        pixels = min(scratch // (2 * masks.element_size()), INT_MAX // 2)
        most = max(1, pixels // math.prod(masks.shape[1:]))
        pieces = runs(len(masks), most, avoid=risky_lengths(masks))
        return [rle for rows in pieces for rle in stock(masks[rows])]


def _pieces(masks: Tensor, pixels: int) -> list[Tensor]:
    """Whole masks, of at most `pixels` together unless there is only one."""
    return list(masks.split(max(1, pixels // math.prod(masks.shape[1:]))))


def _encode(masks: Tensor) -> Encoded:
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
    """Whether each pixel differs from the one before it in column order, or the first from 0."""
    flags = torch.empty_like(masks, dtype=torch.bool)
    torch.ne(masks[:, 1:], masks[:, :-1], out=flags[:, 1:])
    torch.ne(masks[:, 0, 1:], masks[:, -1, :-1], out=flags[:, 0, 1:])
    flags[:, 0, 0] = masks[:, 0, 0]
    return flags


def _positions(flags: Tensor) -> NDArray[Any]:
    """Where `flags` is set, counted in order of mask, column and row."""
    by_column = flags.transpose(1, 2)
    if flags.device.type != "cpu":
        return tritonsafe.nonzero(by_column.flatten())[:, 0].cpu().numpy()
    sample = flags.numpy()[:, ::_SAMPLED_ROW]
    if not flags.is_contiguous() or np.count_nonzero(sample) > _MOST_TO_SORT * sample.size:
        return np.flatnonzero(by_column.flatten().numpy())
    mask, row, column = np.unravel_index(_search_by_words(flags.flatten().numpy()), flags.shape)
    return np.sort(np.ravel_multi_index((mask, column, row), by_column.shape))


def _search_by_words(flags: NDArray[Any]) -> NDArray[Any]:
    """`np.flatnonzero` for sparse flags. torch's threads first pass over them, eight at a time."""
    end = len(flags) // 8 * 8
    words = flags[:end].view(np.int64)
    occupied = np.flatnonzero(torch.from_numpy(words).bool().numpy())
    word, byte = np.divmod(np.flatnonzero(words[occupied].view(np.bool_)), 8)
    return np.concatenate([occupied[word] * 8 + byte, np.flatnonzero(flags[end:]) + end])

"""Steps on lists of (box, anchor) pairs.

In a tensor of indices, -1 means none. Marking an entry so, where other code would drop it, spares a
GPU a host sync.
"""

from __future__ import annotations

from typing import Callable, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.experimental import fits, scratch_bytes
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.claims.fallback import LARGEST
from tritonsafe_plugins.common.memory import CACHE_BYTES

#: The most that a listed pair takes, with all that is computed for it.
_BYTES_LISTED = 128
#: The temporary memory for each pair whose IoU or cost is being computed.
BYTES_MEASURED = 200


def take_or(values: Tensor, indices: Tensor, otherwise: float) -> Tensor:
    """`values[indices]` for `(n,)` values, with `otherwise` where an index is -1."""
    return torch.cat([values, values.new_full((1,), otherwise)])[indices]


def mask_indices(wanted: Tensor, indices: Tensor) -> Tensor:
    """`indices`, with -1 where `wanted` is false. The two broadcast."""
    return torch.where(wanted, indices, -1)


def index_to_mask(indices: Tensor, count: int) -> Tensor:
    """From `(n,)` indices to a `(count,)` mask that is true at each of them."""
    return indices.new_zeros(count + 1, dtype=torch.bool).index_fill_(0, indices + 1, 1)[1:]


def arange_like(count: int, like: Tensor) -> Tensor:
    """`(count,)` numbers from 0, on the device of `like`."""
    return torch.arange(count, device=like.device)


def is_out_of_range(x: Tensor, least: float | None = None) -> Tensor:
    """A scalar on the device: whether `x` has NaN, a number that may overflow, or one too low."""
    most = min(LARGEST, torch.finfo(x.dtype).max / 2)
    return ~((x.amin() >= (-most if least is None else least)) & (x.amax() <= most))


def spoils_other_pairs(boxes: Tensor, predicted: Tensor, scores: Tensor) -> Tensor:
    """A scalar: whether code that measures every pair may not get 0 for those that are apart."""
    is_odd = is_out_of_range(boxes) | is_out_of_range(predicted)
    return is_odd | is_out_of_range(scores, least=0)


def true_indices(mask: Tensor, is_odd: Tensor) -> Tensor:
    """Where the `(n,)` mask is true, in any order. The same host sync declines odd input."""
    count, refused = torch.stack([mask.sum(), is_odd.sum()]).tolist()
    if refused:
        raise Mismatch("some boxes, scores or overlaps are negative, not finite or too large")
    return mask.float().topk(count, sorted=False).indices


def chunk_size(like: Tensor, bytes_each: int = BYTES_MEASURED) -> int:
    """How many entries to compute at once on the device of `like`. A CPU's stay in its cache."""
    room = min(scratch_bytes(), CACHE_BYTES) if like.device.type == "cpu" else scratch_bytes()
    return max(1, room // bytes_each)


def map_chunks(
    function: Callable[..., tuple[Tensor, ...]], size: int, *lists: Tensor
) -> tuple[Tensor, ...]:
    """`function(*lists)`, on `size` entries at a time. They and its results are `(n, ...)`."""
    if len(lists[0]) <= size:
        return function(*lists)
    parts = (function(*some) for some in zip(*(x.split(size) for x in lists)))
    return tuple(map(torch.cat, zip(*parts)))


def pairs_in_turns(boxes: Tensor, anchors: Tensor) -> Iterator[tuple[range, Tensor, Tensor]]:
    """`box_pairs` for a range of boxes at a time. All go in one turn, up to a large crowd.

    `boxes` are `(boxes, 4)`, and `anchors` are `(anchors, 2 or 4)`. Each turn gives its range, and
    each pair's box and anchor.
    """
    step = max(1, min(len(boxes), scratch_bytes() // 4 // max(1, len(anchors))))
    # Large boxes meet most anchors, and a pair takes more memory in a list than in stock's matrix.
    while step > 1 and not fits(step * len(anchors) * _BYTES_LISTED, boxes.device):
        step //= 2
    for start in range(0, len(boxes), step):
        box, anchor = tritonsafe.box_pairs(boxes[start : start + step], anchors)
        yield range(start, min(start + step, len(boxes))), box + start if start else box, anchor


def squares_around(points: Tensor, radius: Tensor) -> Tensor:
    """From `(n, 2)` to `(n, 4)`: squares that reach past `radius`, however that is rounded."""
    wide, reach = points.float(), radius.float()
    reach = reach + (wide.abs() + reach) * (2 * torch.finfo(points.dtype).eps)
    return torch.cat([wide - reach, wide + reach], -1)


def enclosing(first: Tensor, second: Tensor) -> Tensor:
    """The least boxes that hold both. Either may be `(..., 2)` points, or `(..., 4)`."""
    low = torch.minimum(first[..., :2], second[..., :2])
    return torch.cat([low, torch.maximum(first[..., -2:], second[..., -2:])], -1)


def first_claims(claimed: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`(count,)` each: an anchor's first index in the `(n,)` `claimed`, and whether it has more."""
    first = tritonsafe.best_pairs(claimed, torch.zeros_like(claimed, dtype=torch.float32), count)
    return first, index_to_mask(
        mask_indices(first[claimed] != arange_like(len(claimed), claimed), claimed), count
    )


class BestBoxes:
    """For each anchor, the first `box` with the greatest `value` so far: at first -1 and -inf."""

    def __init__(self, count: int, like: Tensor) -> None:
        self.box = like.new_full((count,), -1, dtype=torch.int64)
        self.value = like.new_full((count,), float("-inf"), dtype=torch.float32)

    def add(self, box: Tensor, anchor: Tensor, values: Tensor) -> None:
        """All three are `(pairs,)`."""
        best = tritonsafe.best_pairs(anchor, values, len(self.box))
        value = take_or(values, best, float("-inf"))
        self.box = torch.where(value > self.value, take_or(box, best, -1), self.box)
        self.value = torch.maximum(value, self.value)


def top_of_rows(
    row: Tensor,
    column: Tensor,
    values: Tensor,
    k: int,
    shape: tuple[int, int],
    *,
    zeros_matter: Tensor | bool,
    is_odd: Tensor,
) -> tuple[Tensor, Tensor]:
    """What `matrix.topk(k)` chooses, where the matrix holds `values` and is otherwise 0.

    `row`, `column` and `values` are `(pairs,)`, and `shape` is the matrix's.

    torch breaks ties by the whole row, and differently on each device. So a row whose k-th place is
    tied is built, and torch is asked; unless it is tied at 0 and its `zeros_matter` is false.

    Returns:
        `(rows, k)` indices in the list, and their columns. A zero that is not listed has -1.
    """
    rows, width = shape
    top = tritonsafe.top_pairs(row, values, k + 1, rows)
    last, next_ = take_or(values, top[:, k - 1 :], 0).unbind(1)
    is_tied = ((last == next_) | next_.isnan()) & ((last != 0) | zeros_matter)
    pairs = top[:, :k].contiguous()
    columns = take_or(column, pairs, -1)
    tied = true_indices(is_tied, is_odd)
    if len(tied) == 0:
        return pairs, columns
    places = row * width + column
    for some in tied.split(max(1, scratch_bytes() // 8 // width)):
        slot = some.new_full((rows,), len(some)).index_copy_(0, some, arange_like(len(some), some))
        matrix = values.new_zeros((len(some) + 1, width))  # the last row takes all the others
        matrix[slot[row], column] = values
        columns[some] = chosen = matrix[:-1].topk(k).indices
        wanted = some[:, None] * width + chosen
        found = torch.searchsorted(places, wanted)
        pairs[some] = mask_indices(take_or(places, found, -1) == wanted, found)
    return pairs, columns

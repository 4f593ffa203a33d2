"""Steps on lists of pairs. In a list of places, -1 means none, which spares a GPU host syncs."""

from __future__ import annotations

from typing import Callable, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe._dispatch import memory as headroom
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.claims.fallback import LARGEST
from tritonsafe_plugins.common.memory import PIECE

#: The most that a listed pair takes, with all that is computed for it.
_BYTES_LISTED = 128


def at(values: Tensor, places: Tensor, otherwise: float) -> Tensor:
    return torch.cat([values, values.new_full((1,), otherwise)])[places]


def only(wanted: Tensor, places: Tensor) -> Tensor:
    return torch.where(wanted, places, -1)


def occurs(places: Tensor, count: int) -> Tensor:
    """For each number below `count`, whether it is among `places`."""
    return places.new_zeros(count + 1, dtype=torch.bool).index_fill_(0, places + 1, 1)[1:]


def numbered(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def is_out_of_range(x: Tensor, least: float | None = None) -> Tensor:
    """On the device: whether `x` has NaN, a number that may overflow, or one below `least`."""
    most = min(LARGEST, torch.finfo(x.dtype).max / 2)
    return ~((x.amin() >= (-most if least is None else least)) & (x.amax() <= most))


def spoils_other_pairs(boxes: Tensor, predicted: Tensor, scores: Tensor) -> Tensor:
    """Whether code that measures every pair may not get 0 for those that do not overlap."""
    is_odd = is_out_of_range(boxes) | is_out_of_range(predicted)
    return is_odd | is_out_of_range(scores, least=0)


def where_true(mask: Tensor, is_odd: Tensor) -> Tensor:
    """The places of `mask` that are set, in any order. The same host sync refuses odd input."""
    count, refused = torch.stack([mask.sum(), is_odd.sum()]).tolist()
    if refused:
        raise Mismatch("some boxes, scores or overlaps are negative, not finite or too large")
    return mask.float().topk(count, sorted=False).indices


def piece_size(like: Tensor, scratch: int, bytes_each: int) -> int:
    return max(1, (min(scratch, PIECE) if like.device.type == "cpu" else scratch) // bytes_each)


def in_pieces(
    function: Callable[..., tuple[Tensor, ...]], size: int, *lists: Tensor
) -> tuple[Tensor, ...]:
    """`function(*lists)`, for one that treats each entry on its own."""
    if len(lists[0]) <= size:
        return function(*lists)
    parts = (function(*some) for some in zip(*(x.split(size) for x in lists)))
    return tuple(map(torch.cat, zip(*parts)))


def pairs_in_turns(
    boxes: Tensor, anchors: Tensor, scratch: int, margin: float = 0.0
) -> Iterator[tuple[range, Tensor, Tensor]]:
    """`box_pairs` for a range of boxes at a time. All go in one turn, up to a large crowd."""
    step = max(1, min(len(boxes), scratch // 4 // max(1, len(anchors))))
    # Large boxes meet most anchors, and a pair takes more memory in a list than in stock's matrix.
    while step > 1 and not headroom.has_room(step * len(anchors) * _BYTES_LISTED, boxes.device):
        step //= 2
    for start in range(0, len(boxes), step):
        box, anchor = tritonsafe.box_pairs(boxes[start : start + step], anchors, margin=margin)
        yield range(start, min(start + step, len(boxes))), box + start if start else box, anchor


def around(points: Tensor, radius: Tensor) -> Tensor:
    """Squares that reach past `radius` from each point, however that is rounded in their dtype."""
    wide, reach = points.float(), radius.float()
    reach = reach + (wide.abs() + reach) * (2 * torch.finfo(points.dtype).eps)
    return torch.cat([wide - reach, wide + reach], -1)


def enclosing(first: Tensor, second: Tensor) -> Tensor:
    """The least boxes that hold both. Either may be points."""
    low = torch.minimum(first[..., :2], second[..., :2])
    return torch.cat([low, torch.maximum(first[..., -2:], second[..., -2:])], -1)


def first_claims(claimed: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` anchors: its first place in `claimed`, and whether it has another."""
    first = tritonsafe.best_pairs(claimed, torch.zeros_like(claimed, dtype=torch.float32), count)
    return first, occurs(only(first[claimed] != numbered(len(claimed), claimed), claimed), count)


class BestBoxes:
    """For each anchor, the first `box` with the greatest `value` so far: at first -1 and -inf."""

    def __init__(self, count: int, like: Tensor) -> None:
        self.box = like.new_full((count,), -1, dtype=torch.int64)
        self.value = like.new_full((count,), float("-inf"), dtype=torch.float32)

    def add(self, box: Tensor, anchor: Tensor, values: Tensor) -> None:
        best = tritonsafe.best_pairs(anchor, values, len(self.box))
        value = at(values, best, float("-inf"))
        self.box = torch.where(value > self.value, at(box, best, -1), self.box)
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
    scratch: int,
) -> tuple[Tensor, Tensor]:
    """What `matrix.topk(k)` chooses, where the matrix holds `values` and is otherwise 0.

    torch breaks ties by the whole row, and differently on each device. So a row whose k-th place is
    tied is built, and torch is asked; unless it is tied at 0 and its `zeros_matter` is false.

    Returns:
        `(rows, k)` places in the list, and their columns. A zero that is not listed has no place.
    """
    rows, width = shape
    top = tritonsafe.top_pairs(row, values, k + 1, rows)
    last, next_ = at(values, top[:, k - 1 :], 0).unbind(1)
    is_tied = ((last == next_) | next_.isnan()) & ((last != 0) | zeros_matter)
    pairs = top[:, :k].contiguous()
    columns = at(column, pairs, -1)
    tied = where_true(is_tied, is_odd)
    if len(tied) == 0:
        return pairs, columns
    places = row * width + column
    for some in tied.split(max(1, scratch // 8 // width)):
        slot = some.new_full((rows,), len(some)).index_copy_(0, some, numbered(len(some), some))
        matrix = values.new_zeros((len(some) + 1, width))  # the last row takes all the others
        matrix[slot[row], column] = values
        columns[some] = chosen = matrix[:-1].topk(k).indices
        wanted = some[:, None] * width + chosen
        found = torch.searchsorted(places, wanted)
        pairs[some] = only(at(places, found, -1) == wanted, found)
    return pairs, columns

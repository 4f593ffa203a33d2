"""Matching one image with a dynamic k, as in SimOTA and RTMDet, on a list of pairs.

A pair is listed if the prediction overlaps the box, or the anchor is near it. Any pair may win,
however far apart. But one that is not in the list costs at least a known floor. So the list settles
every choice below that floor, and only the rest need a whole row or column.

Each box bears on the others, so a fork with rules of its own cannot be rescued in pieces.
`tritonsafe_kernels.dynamic_k` describes the rules.
"""

from __future__ import annotations

import abc
import math
from typing import Callable, Iterator, Sequence

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_kernels.dynamic_k.costs import dynamic_ks
from tritonsafe_plugins.common import sparse
from tritonsafe_plugins.common.assigners import refuse_float64
from tritonsafe_plugins.common.sparse import arange_like, index_to_mask, mask_indices, take_or


class Costs(abc.ABC):
    """One image's costs. Anchors are numbered among the candidates: those near any box.

    Its methods take and return `(pairs,)` tensors.
    """

    #: `(boxes, 4)` and `(candidates, 4)`. A pair whose two do not meet has IoU 0, and costs at
    #: least the scalar `floor`.
    boxes: Tensor
    reach: Tensor
    floor: Tensor
    #: Whether the input is such that the above may not hold.
    is_odd: Tensor
    #: For each box: its class. For each anchor and class: its cost if that is not the box's class.
    labels: Tensor
    absent: Tensor
    #: Whether stock's matrices are boxes x anchors, and not anchors x boxes.
    has_boxes_first = False

    @abc.abstractmethod
    def iou(self, box: Tensor, anchor: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def cost(self, box: Tensor, anchor: Tensor, iou: Tensor) -> Tensor: ...

    def measure(self, box: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        iou = self.iou(box, anchor)
        return iou, self.cost(box, anchor, iou)

    def class_terms(self, anchor: Tensor, label: Tensor, present: Tensor) -> Tensor:
        """`(pairs, classes)`. Only the term of the box's own class differs from box to box."""
        return self.absent.index_select(0, anchor).scatter_(1, label[:, None], present[:, None])


def adds_as_stock_does(classes: int, device: torch.device) -> bool:
    """On a GPU, the order in which a long row is added up depends on how its address is aligned."""
    return device.type == "cpu" or classes < 128 or classes % 8 == 0


def has_float32_penalties() -> bool:
    """SimOTA's are a mask times a number, which has the default dtype. Ours ranks only float32."""
    return torch.get_default_dtype() != torch.float64


def floor_of(iou_cost: Tensor, other: float) -> Tensor:
    """A little less than the cost of an IoU of 0, plus the least of another part."""
    return iou_cost * 0.999 + other


def candidates(boxes: Tensor, reach: Tensor, is_near: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The indices of the anchors that are near any box.

    `boxes` are `(boxes, 4)`, and `reach` is `(anchors, 4)`. `is_near(box, anchor)` is asked about
    the pairs whose two meet.
    """
    found = reach.new_zeros(len(reach), dtype=torch.bool)
    size = sparse.chunk_size(boxes)
    for _, box, anchor in sparse.pairs_in_turns(boxes, reach):
        (near,) = sparse.map_chunks(lambda *pairs: (is_near(*pairs),), size, box, anchor)
        found |= index_to_mask(mask_indices(near, anchor), len(reach))
    return found.nonzero()[:, 0]


@torch.no_grad()
def match(costs: Costs, most: int) -> Tensor:
    """`(candidates,)`: each one's box, or -1. A box's k is the sum of its `most` best IoUs."""
    return _Claims(costs, min(most, len(costs.reach))).run()


class _Claims:
    def __init__(self, costs: Costs, most: int) -> None:
        self.costs, self.most = costs, most
        self.boxes, self.anchors = (arange_like(len(x), x) for x in (costs.boxes, costs.reach))
        each = sparse.BYTES_MEASURED + 4 * costs.absent.shape[1]
        self.chunk = sparse.chunk_size(costs.boxes, each)

    def run(self) -> Tensor:
        costs, claimants, claimed = self.costs, [], []
        cheapest = sparse.BestBoxes(len(self.anchors), costs.boxes)
        for turn, box, anchor in sparse.pairs_in_turns(costs.boxes, costs.reach):
            iou, cost = sparse.map_chunks(costs.measure, self.chunk, box, anchor)
            refuse_float64(cost)
            cheapest.add(box, anchor, -cost)
            for some, claims in self._claims(turn, box - turn.start, anchor, iou, cost):
                claimants.append(some[:, None].expand_as(claims).flatten())
                claimed.append(claims.flatten())
        first, is_contested = sparse.first_claims(torch.cat(claimed), len(self.anchors))
        owner = torch.where(is_contested, cheapest.box, take_or(torch.cat(claimants), first, -1))
        unsettled = (is_contested & (-cheapest.value >= costs.floor)).nonzero()[:, 0]
        for some in self._split(unsettled, len(self.boxes)):
            owner[some] = self._matrix(self.boxes, some[:, None]).argmin(1)
        return owner

    def _claims(
        self, turn: range, row: Tensor, anchor: Tensor, iou: Tensor, cost: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Some boxes of this turn, and for each a row of the anchors that it claims, or -1.

        The four tensors are `(pairs,)`, and `row` counts from the turn's first box.
        """
        boxes = self.boxes[turn.start : turn.stop]
        k = self._k(turn, take_or(iou, tritonsafe.top_pairs(row, iou, self.most, len(turn)), 0))
        top = tritonsafe.top_pairs(row, -cost, self.most + 1, len(turn))
        edge = top.gather(1, torch.stack([k - 1, k], 1).clamp(max=self.most))
        last, next_ = take_or(cost, edge, math.inf).unbind(1)
        # In half precision IoUs can exceed 1, and k then `most`. That shows here as a tie.
        is_unsettled = (last >= self.costs.floor) | (last == next_)
        is_claimed = arange_like(self.most, k) < k.masked_fill(is_unsettled, 0)[:, None]
        yield boxes, mask_indices(is_claimed, take_or(anchor, top[:, :-1], -1))
        unsettled = sparse.true_indices(is_unsettled, self.costs.is_odd | cost.isnan().any())
        for some in self._split(unsettled, len(self.anchors)):
            own, own_k = boxes[some], k[some]
            matrix = self._matrix(own[:, None], self.anchors)
            for count in set(own_k.tolist()):  # how torch breaks ties depends on k
                yield (
                    own,
                    mask_indices(
                        own_k[:, None] == count, matrix.topk(count, largest=False).indices
                    ),
                )

    def _k(self, turn: range, ious: Tensor) -> Tensor:
        """torch's order of adding depends on the shape, so they are added in stock's."""
        whole = ious.new_zeros((len(self.boxes), self.most))
        whole[turn.start : turn.stop] = ious
        return dynamic_ks(whole, self.costs.has_boxes_first)[turn.start : turn.stop]

    def _split(self, lines: Tensor, length: int) -> Sequence[Tensor]:
        return lines.split(max(1, self.chunk // length)) if len(lines) else ()

    def _matrix(self, box: Tensor, anchor: Tensor) -> Tensor:
        box, anchor = torch.broadcast_tensors(box, anchor)
        _, cost = sparse.map_chunks(self.costs.measure, self.chunk, box.flatten(), anchor.flatten())
        return cost.view(box.shape)

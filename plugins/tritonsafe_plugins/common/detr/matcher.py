"""A call of a Hungarian matcher: its probes, and its rescue by the stock code on each image."""

from __future__ import annotations

import abc
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterator, Optional, Sequence, Tuple, TypeVar

import torch
from torch import Tensor

from tritonsafe.experimental import (
    Call,
    Recognizer,
    Traits,
    random_state,
    risky_lengths,
    safe_length,
    stock_on_piece,
)
from tritonsafe_plugins.common import memory, rounding
from tritonsafe_plugins.common.installed import Function, with_globals
from tritonsafe_plugins.common.scenes import scrambled

M = TypeVar("M", bound="MatcherCall")

#: An image's number in the batch, and those of its boxes that are wanted, or None for all.
Chosen = Tuple[int, Optional[Sequence[int]]]

SOLVER = "linear_sum_assignment"

#: Traits. The class cost is a focal loss, and not a softmax.
FOCAL = "focal"
#: Its logarithms are taken of the logits, with `logsigmoid`.
OF_LOGITS = "of_logits"
#: Each box's class is picked from the logits before the sigmoid is taken.
PICKS_FIRST = "picks_first"
#: A negative width or height is taken as 0.
CLAMPS = "clamps"


@dataclass(eq=False)
class MatcherCall(Call):
    op = "hungarian"

    #: `(images, queries, 4)` centres and sizes, and `(images, queries, classes)`.
    predicted: Tensor
    logits: Tensor
    #: For each image, `(boxes, 4)` and `(boxes,)`.
    boxes: Sequence[Tensor]
    labels: Sequence[Tensor]
    #: In a probe, what the solver has been given since the last result. Otherwise None.
    solved: list[Tensor] | None

    @property
    @abc.abstractmethod
    def recognizer(self) -> Recognizer[Any]: ...

    @abc.abstractmethod
    def focal(self, traits: Traits) -> tuple[float, float] | None:
        """Its alpha and gamma, unless the class cost is a softmax."""

    @abc.abstractmethod
    def with_images(self: M, chosen: Sequence[Chosen]) -> M:
        """The call for a batch of those."""

    @abc.abstractmethod
    def join(self, results: list[Any]) -> Any:
        """The batch's result, from one for each image. Only the first image of each counts."""

    def pads(self) -> bool:
        """Whether stock compares each query with its image's padded boxes, and not the batch's."""
        return False

    def cost_tolerance(self) -> float:
        """How far a probe's costs may be from stock's."""
        return 0

    @property
    def sizes(self) -> list[int]:
        """The number of boxes in each image."""
        return [x.shape[0] for x in self.boxes]

    def is_known(self) -> bool:
        return self.recognizer.is_known(self)

    def compared_boxes(self) -> int:
        """Those with which stock compares each query."""
        return max(self.sizes) if self.pads() else sum(self.sizes)

    def peak_bytes(self) -> float:
        images, queries = self.predicted.shape[:2]
        return memory.detr_matcher(images * queries, self.compared_boxes())

    def describe(self) -> str:
        images, queries = self.predicted.shape[:2]
        return f"{images:,} x {queries:,} queries x {sum(self.sizes):,} boxes"

    def box_count(self) -> int:
        return max(self.sizes)

    def is_exact(self) -> bool:
        """On a CPU, only a square is the same wherever its element is."""
        focal = self.focal(self.recognizer.listed_traits(self))
        return not (focal and focal[1] != 2 and rounding.is_on_a_cpu(self.predicted))

    def comparable(self, result: Any) -> Any:
        """Most changes to a cost change no match, so a probe compares the costs too."""
        if not self.solved:
            return result
        costs = SortedCosts(self.solved, self.cost_tolerance())
        self.solved.clear()
        return result, costs

    def solver(self) -> Callable[..., Any]:
        """The installed one, which breaks ties as it does for stock. A probe's notes its costs."""
        solve: Callable[..., Any] = self.function.__globals__[SOLVER]
        solved = self.solved
        if solved is None:
            return solve

        def noting(costs: Any, *args: Any, **kwargs: Any) -> Any:
            solved.append(torch.as_tensor(costs))
            return solve(costs, *args, **kwargs)

        return noting

    def installed(self) -> Function:
        """The stock method. In a probe, it is a copy that has the probe's solver."""
        if self.solved is None or SOLVER not in self.function.__globals__:
            return self.function
        return with_globals(self.function, {SOLVER: self.solver()})


class SortedCosts:
    """Costs in any order, since pieces take the images and the groups of queries in another."""

    def __init__(self, solved: Sequence[Tensor], tolerance: float) -> None:
        self.values = torch.cat([x.flatten().cpu().double() for x in solved]).sort().values
        self.tolerance = tolerance

    def __eq__(self, other: Any) -> bool:
        own, theirs, slack = self.values, other.values, self.tolerance
        return own.shape == theirs.shape and bool(own.allclose(theirs, slack, slack))


def match_by_image(call: MatcherCall) -> Any:
    """Each image gets the random numbers, such as a mask's points, that the batch would."""
    *others, last = (_piece(call, image) for image in range(len(call.boxes)))
    results = []
    for piece in others:
        with random_state.undone():
            results.append(stock_on_piece(piece))
    return call.join([*results, stock_on_piece(last)])


def _piece(call: M, image: int) -> M:
    """That image alone, unless it has one box, or as many as it has queries or classes.

    A matcher puts a batch's queries and boxes in one matrix, and a fork may then take another
    branch. A second image, with a few of the fullest one's boxes, keeps the lengths apart.
    """
    sizes = call.sizes
    avoid = risky_lengths(call.predicted, call.logits, getattr(call, "outputs", None))
    if sizes[image] not in avoid or call.solved is not None or call.is_known():
        return call.with_images([(image, None)])
    avoid |= {2 * length for length in avoid}
    extra, fullest = safe_length(sizes[image], avoid) - sizes[image], sizes.index(max(sizes))
    rows = [row % sizes[fullest] for row in range(extra)]
    return call.with_images([(image, None), (fullest, rows)])


def probes(call: M, traits: Traits, device: torch.device) -> Iterator[M]:
    """The first batch fills whole vectors, so its pieces round as the whole does.

    The others have too few pairs for one, which shows where the code takes its sigmoid.
    """
    shapes = [([7, 0, 70, 1], 64, 3), *[([2], 6, 64)] * 4]
    for seed, (sizes, queries, classes) in enumerate(shapes, 1):
        predicted = probe_boxes(len(sizes), queries, seed=1000 * seed)
        predicted[:, -1] = predicted[:, -2]
        if CLAMPS in traits:
            predicted[:, 1, 2] *= -1
        logits = scrambled(len(sizes), queries, classes, seed=1100 * seed) * 18 - 6
        if seed > 1:
            logits = _rounded_by_place(logits.flatten())[:queries, None].repeat(1, 1, classes)
        labels = scrambled(sum(sizes), seed=1200 * seed).mul(classes).long()
        yield replace(
            call,
            predicted=predicted.to(device),
            logits=logits.to(device),
            boxes=probe_boxes(sum(sizes), seed=1300 * seed).to(device).split(sizes),
            labels=labels.to(device).split(sizes),
            solved=[],
        )


def probe_boxes(*shape: int, seed: int) -> Tensor:
    """`(*shape, 4)` centres and sizes. Every third is tiny, which shows what guards a divisor."""
    found = scrambled(*shape, 4, seed=seed) * 0.6 + 0.02
    found[..., ::3, :] = found[..., ::3, :] * 4e-4 + found.new_tensor([0.3, 0.3, 0, 0])
    return found


def _rounded_by_place(logits: Tensor) -> Tensor:
    """Those first whose sigmoid is another in a CPU's scalar code than in its vector code."""
    differs = torch.cat([x.sigmoid() for x in logits.split(7)]) != logits.sigmoid()
    return torch.cat([logits[differs], logits])

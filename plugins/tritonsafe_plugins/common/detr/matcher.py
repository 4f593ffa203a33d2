"""The Hungarian matcher, with each image's queries against its own boxes only.

A `Given` has `logits` and `predicted` for the batch, and `labels` and `boxes` for each image.
"""

from __future__ import annotations

import abc
import functools
import itertools
from types import FunctionType
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tritonsafe._dispatch import random_state
from tritonsafe._ops.block_cost import BLOCK_COST
from tritonsafe._patches.pieces.chunking import next_safe, risky_lengths
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.block_cost.fallback import Batch, Rules, total
from tritonsafe_plugins.common import rounding
from tritonsafe_plugins.common.adapter import Adapter
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.detr import memory, scenes
from tritonsafe_plugins.common.scenes import scrambled

SOLVER = "linear_sum_assignment"


class Matcher(Adapter):
    """The installed solver is given the matrices that stock gives it, so it breaks ties alike."""

    op = "hungarian"
    probe_device: torch.device | str = "cpu"
    #: Whether stock compares each query with its image's padded boxes, and not the whole batch's.
    pads = False
    #: In a probe, the solver's input since the last result.
    _solved: tuple[Tensor, ...] = ()

    @abc.abstractmethod
    def rules(self, given: Given) -> Rules: ...

    @abc.abstractmethod
    def class_weight(self) -> float: ...

    @abc.abstractmethod
    def focal(self) -> tuple[float, float] | None:
        """Its alpha and gamma, unless the class cost is a softmax."""

    @abc.abstractmethod
    def images(self, given: Given, chosen: Sequence[tuple[int, list[int] | None]]) -> Given:
        """A batch of some images, each with those of its boxes, or with all for None."""

    @abc.abstractmethod
    def joined(self, given: Given, results: list[Any]) -> Any:
        """The batch's result, from one for each image. Only the first image of each counts."""

    @property
    def traits(self) -> set[str]:
        """Ours takes only known code, so no other is probed for them."""
        if self._traits is None:
            self._traits = self.listed_traits
        return self._traits

    def stock_bytes(self, given: Given) -> float:
        images, queries = given.predicted.shape[:2]
        return memory.matcher(images * queries, (max if self.pads else sum)(sizes_of(given)))

    def describe(self, given: Given) -> str:
        images, queries = given.predicted.shape[:2]
        return f"{images:,} x {queries:,} queries x {sum(sizes_of(given)):,} boxes"

    def box_count(self, given: Given) -> int:
        return max(sizes_of(given))

    def is_exact(self, given: Given) -> bool:
        """On a CPU, only a square is the same wherever its element is."""
        focal = self.focal()
        return not (focal and focal[1] != 2 and rounding.is_on_a_cpu(given.predicted))

    def probes(self) -> Iterator[tuple[Given]]:
        """The first batch fills whole vectors, so its pieces round as the whole does.

        The others have too few pairs for one, which shows where the code takes its sigmoid.
        """
        shapes = [([7, 0, 70, 1], 64, 3), *[([2], 6, 64)] * 4]
        for seed, (sizes, queries, classes) in enumerate(shapes, 1):
            predicted = scenes.boxes(len(sizes), queries, seed=1000 * seed)
            predicted[:, -1] = predicted[:, -2]
            predicted[:, 1, 2] *= -1 if "clamps" in self.traits else 1
            logits = scrambled(len(sizes), queries, classes, seed=1100 * seed) * 18 - 6
            if seed > 1:
                logits = _rounded_by_place(logits.flatten())[:queries, None].repeat(1, 1, classes)
            labels = scrambled(sum(sizes), seed=1200 * seed).mul(classes).long()
            made = logits, predicted, labels, scenes.boxes(sum(sizes), seed=1300 * seed)
            logits, predicted, labels, boxes = (x.to(self.probe_device) for x in made)
            given = Given(logits=logits, predicted=predicted, is_probe=True)
            yield (given.but(labels=labels.split(sizes), boxes=boxes.split(sizes)),)

    def installed(self, given: Given) -> Any:
        """The stock method. In a probe, it is a copy whose costs are noted."""
        method = self.method
        if not (given.is_probe and SOLVER in method.__globals__):
            return method
        scope = {**method.__globals__, SOLVER: self.solver(given)}
        noting = FunctionType(method.__code__, scope, None, method.__defaults__, method.__closure__)
        noting.__kwdefaults__ = method.__kwdefaults__
        return noting

    def solver(self, given: Given) -> Any:
        solve = self.method.__globals__[SOLVER]

        def noting(costs: Any, *args: Any, **kwargs: Any) -> Any:
            self._solved += (torch.as_tensor(costs),)
            return solve(costs, *args, **kwargs)

        return noting if given.is_probe else solve

    def comparable(self, result: Any) -> Any:
        """Most changes to a cost change no match, so a probe compares the costs too."""
        solved, self._solved = self._solved, ()
        return (result, Costs(solved, self.cost_tolerance())) if solved else result

    def cost_tolerance(self) -> float:
        return 0

    def in_pieces(self, stock: Callable[..., Any], scratch: int, given: Given) -> Any:
        """Each image gets the random numbers, such as a mask's points, that the batch would."""
        *others, last = (self._piece(given, n) for n in range(len(given.boxes)))
        results = []
        for image in others:
            with random_state.undone():
                results.append(stock(image))
        return self.joined(given, [*results, stock(last)])

    def _piece(self, given: Given, image: int) -> Given:
        """That image alone, unless it has one box, or as many as it has queries or classes.

        A matcher puts a batch's queries and boxes in one matrix, and a fork may then take another
        branch. A second image, with a few of the fullest one's boxes, keeps the lengths apart.
        """
        sizes = sizes_of(given)
        avoid = risky_lengths(given.predicted, given.logits, given.outputs)
        if sizes[image] not in avoid or given.is_probe or not self._survey.unknown:
            return self.images(given, [(image, None)])
        avoid |= {2 * length for length in avoid}
        extra, fullest = next_safe(sizes[image], avoid) - sizes[image], sizes.index(max(sizes))
        rows = [row % sizes[fullest] for row in range(extra)]
        return self.images(given, [(image, None), (fullest, rows)])

    def matches(self, given: Given, groups: int = 1) -> list[tuple[Tensor, Tensor]]:
        """Each image's queries and boxes. Each of the `groups` of queries is matched on its own."""
        if given.predicted.shape[1] % groups:
            raise Mismatch("its groups of queries are not of one size")
        costs = self.costs(given).cpu().numpy()
        if not np.isfinite(costs).all():  # which each codebase treats in its own way
            raise Mismatch("a cost is not finite")
        solve, step, found = self.solver(given), given.predicted.shape[1] // groups, []
        for block in blocks_of(costs, sizes_of(given)):
            parts = [solve(block[n * step : (n + 1) * step]) for n in range(groups)]
            queries = np.concatenate([part[0] + n * step for n, part in enumerate(parts)])
            boxes = np.concatenate([part[1] for part in parts])
            found.append((torch.from_numpy(queries).long(), torch.from_numpy(boxes).long()))
        return found

    @torch.no_grad()
    def costs(self, given: Given) -> Tensor:
        """`(boxes, queries)`. An empty image borrows a box, so that NaN in its queries shows."""
        if self._survey.unknown:
            raise Mismatch("the plugin does not know this matcher")
        sizes, predicted = sizes_of(given), given.predicted
        fullest, rows = sizes.index(max(sizes)), [max(1, size) for size in sizes]
        labels, boxes = (
            torch.cat([x if size else each[fullest][:1] for x, size in zip(each, sizes)])
            for each in (given.labels, given.boxes)
        )
        if not _is_usual(given, labels, boxes):
            raise Mismatch("its boxes or labels are of an unusual type, shape or device")
        images = torch.tensor(np.repeat(np.arange(len(rows)), rows), device="cpu")
        images = images.to(predicted.device, non_blocking=True)
        by_class = self.class_weight() * self.class_costs(given, images, labels)
        batch = Batch(predicted, boxes, images, by_class)
        return BLOCK_COST(None, predicted.device, batch, self.rules(given))  # type: ignore[no-any-return]

    def class_costs(self, given: Given, images: Tensor, labels: Tensor) -> Tensor:
        """`(boxes, queries)`. They stay in torch, since no kernel of ours has its `log`'s bits."""

        def picked(x: Tensor) -> Tensor:
            return x.transpose(1, 2)[images, labels]

        logits, focal = given.logits, self.focal()
        if focal is None:
            return -picked(logits.softmax(-1))
        own = picked(logits)
        chance = (
            self._cpu_sigmoid(given, own, images, picked)
            if rounding.is_on_a_cpu(own)
            else own.sigmoid()
        )
        (alpha, gamma), rest = focal, 1 - chance
        if "of_logits" in self.traits:
            of_hit, of_miss = map(torch.nn.functional.logsigmoid, (own, -own))
        else:
            of_hit, of_miss = (chance + 1e-8).log(), (rest + 1e-8).log()
        return (1 - alpha) * chance**gamma * of_miss - alpha * rest**gamma * of_hit

    def _cpu_sigmoid(self, given: Given, own: Tensor, images: Tensor, picked: Any) -> Tensor:
        """It rounds by place in stock's tensor, which has a column for each class or each box."""
        logits, sizes, queries = given.logits, sizes_of(given), own.shape[1]
        by_box = "picks_first" in self.traits
        columns = (max if self.pads else sum)(sizes) if by_box else logits.shape[2]
        matrix = rounding.Matrix(len(sizes) * queries, columns)
        if not matrix.tails:
            return rounding.vectorised(torch.sigmoid, own)
        if not by_box:
            return picked(logits.flatten(0, 1).sigmoid().view(logits.shape))  # type: ignore[no-any-return]
        starts = itertools.accumulate([0, *sizes])
        places = [np.arange(max(1, n)) + (0 if self.pads else x) for n, x in zip(sizes, starts)]
        column = images.new_tensor(np.concatenate(places)).repeat_interleave(queries)
        row = (images[:, None] * queries + torch.arange(queries, device=images.device)).flatten()
        return matrix.apply(torch.sigmoid, own, row, column)


def blocks_of(costs: Any, sizes: list[int]) -> list[Any]:
    """Each image's `(queries, boxes)` part of `Matcher.costs`."""
    starts, turned = itertools.accumulate([0, *(max(1, size) for size in sizes)]), costs.T
    return [turned[:, start : start + size] for start, size in zip(starts, sizes)]


def _rounded_by_place(logits: Tensor) -> Tensor:
    """Those first whose sigmoid is another in a CPU's scalar code than in its vector code."""
    differs = torch.cat([x.sigmoid() for x in logits.split(7)]) != logits.sigmoid()
    return torch.cat([logits[differs], logits])


def sizes_of(given: Given) -> list[int]:
    return [x.shape[0] for x in given.boxes]


def _is_usual(given: Given, labels: Tensor, boxes: Tensor) -> bool:
    predicted, floats = given.predicted, (torch.float32, torch.float16, torch.bfloat16)
    return bool(
        (boxes.dtype, boxes.device, boxes.shape[1:]) == (torch.float32, predicted.device, (4,))
        and predicted.shape == (len(given.boxes), given.logits.shape[1], 4)
        and predicted.dtype in floats
        and given.logits.dtype in floats
        and labels.dtype in (torch.int64, torch.int32)
        and [x.shape for x in given.labels] == [x.shape[:1] for x in given.boxes]
    )


@functools.lru_cache(maxsize=None)
def order_of_sum(device: torch.device, by_cdist: bool) -> int:
    """`Rules.partner`, as this device adds up four terms in `cdist`, or else in `sum`."""
    terms = (scrambled(64, 4, seed=5000) / 3).to(device)
    found = torch.cdist(terms, terms[:1] * 0, p=1)[:, 0] if by_cdist else terms.sum(-1)
    return next((x for x in (0, 1, 2) if total(terms.t(), x).equal(found)), 0)


class Costs:
    """In any order, since pieces take the images and the groups of queries in another."""

    def __init__(self, solved: Sequence[Tensor], tolerance: float) -> None:
        self.values = torch.cat([x.flatten().cpu().double() for x in solved]).sort().values
        self.tolerance = tolerance

    def __eq__(self, other: Any) -> bool:
        own, theirs, slack = self.values, other.values, self.tolerance
        return own.shape == theirs.shape and bool(own.allclose(theirs, slack, slack))

"""A Hungarian matcher's costs, for each image's queries against its own boxes only."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import BLOCK_COST, Traits
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.block_cost.fallback import Batch, Rules, total
from tritonsafe_plugins.common import rounding
from tritonsafe_plugins.common.assigners import NARROW
from tritonsafe_plugins.common.detr.matcher import OF_LOGITS, PICKS_FIRST, MatcherCall
from tritonsafe_plugins.common.scenes import scrambled


def require_known(call: MatcherCall) -> None:
    """The probes cannot vouch for unknown code, since most changes to a cost change no match."""
    if not call.is_known():
        raise Mismatch("the plugin does not know this matcher")


@torch.no_grad()
def block_costs(call: MatcherCall, traits: Traits, rules: Rules, class_weight: float) -> Tensor:
    """`(boxes, queries)`, where `boxes` are those of the whole batch.

    An empty image borrows a box, so that NaN in its queries shows.
    """
    sizes, predicted = call.sizes, call.predicted
    fullest, rows = sizes.index(max(sizes)), [max(1, size) for size in sizes]
    labels, boxes = (
        torch.cat([x if size else each[fullest][:1] for x, size in zip(each, sizes)])
        for each in (call.labels, call.boxes)
    )
    if not _is_usual(call, labels, boxes):
        raise Mismatch("its boxes or labels are of an unusual type, shape or device")
    images = torch.tensor(np.repeat(np.arange(len(rows)), rows), device="cpu")
    images = images.to(predicted.device, non_blocking=True)
    by_class = class_weight * _class_costs(call, traits, images, labels)
    costs: Tensor = BLOCK_COST(
        None, predicted.device, Batch(predicted, boxes, images, by_class), rules
    )
    return costs


def blocks_of(costs: Any, sizes: list[int]) -> list[Any]:
    """Each image's `(queries, boxes)` part of `block_costs`, which may now be a NumPy array."""
    starts, turned = itertools.accumulate([0, *(max(1, size) for size in sizes)]), costs.T
    return [turned[:, start : start + size] for start, size in zip(starts, sizes)]


def solve(call: MatcherCall, costs: Tensor, groups: int = 1) -> list[tuple[Tensor, Tensor]]:
    """Each image's matched queries and boxes. Each of the `groups` of queries is matched alone.

    `costs` is `(boxes of the batch, queries)`.
    """
    if call.predicted.shape[1] % groups:
        raise Mismatch("its groups of queries are not of one size")
    on_host = costs.cpu().numpy()
    if not np.isfinite(on_host).all():  # which each codebase treats in its own way
        raise Mismatch("a cost is not finite")
    solver, step, found = call.solver(), call.predicted.shape[1] // groups, []
    for block in blocks_of(on_host, call.sizes):
        parts = [solver(block[n * step : (n + 1) * step]) for n in range(groups)]
        queries = np.concatenate([part[0] + n * step for n, part in enumerate(parts)])
        boxes = np.concatenate([part[1] for part in parts])
        found.append((torch.from_numpy(queries).long(), torch.from_numpy(boxes).long()))
    return found


def _picked(x: Tensor, images: Tensor, labels: Tensor) -> Tensor:
    """From `(images, queries, classes)` to `(boxes, queries)`, by each box's image and label."""
    return x.transpose(1, 2)[images, labels]


def _class_costs(call: MatcherCall, traits: Traits, images: Tensor, labels: Tensor) -> Tensor:
    """`(boxes, queries)`. They stay in torch, since no kernel of ours has its `log`'s bits."""
    focal = call.focal(traits)
    if focal is None:
        return -_picked(call.logits.softmax(-1), images, labels)
    logits = _picked(call.logits, images, labels)
    if rounding.is_on_a_cpu(logits):
        chance = _cpu_sigmoid(call, traits, logits, images, labels)
    else:
        chance = logits.sigmoid()
    (alpha, gamma), rest = focal, 1 - chance
    if OF_LOGITS in traits:
        of_hit, of_miss = map(torch.nn.functional.logsigmoid, (logits, -logits))
    else:
        of_hit, of_miss = (chance + 1e-8).log(), (rest + 1e-8).log()
    return (1 - alpha) * chance**gamma * of_miss - alpha * rest**gamma * of_hit


def _cpu_sigmoid(
    call: MatcherCall, traits: Traits, picked: Tensor, images: Tensor, labels: Tensor
) -> Tensor:
    """It rounds by place in stock's tensor, which has a column for each class or each box.

    `picked` and the result are `(boxes, queries)`. `images` and `labels` are `(boxes,)`.
    """
    logits, sizes, queries = call.logits, call.sizes, picked.shape[1]
    by_box = PICKS_FIRST in traits
    columns = call.compared_boxes() if by_box else logits.shape[2]
    matrix = rounding.Matrix(len(sizes) * queries, columns)
    if not matrix.tails:
        return rounding.vectorised(torch.sigmoid, picked)
    if not by_box:
        return _picked(logits.flatten(0, 1).sigmoid().view(logits.shape), images, labels)
    starts = [0] * len(sizes) if call.pads() else itertools.accumulate([0, *sizes])
    places = [np.arange(max(1, size)) + start for size, start in zip(sizes, starts)]
    column = images.new_tensor(np.concatenate(places)).repeat_interleave(queries)
    row = (images[:, None] * queries + torch.arange(queries, device=images.device)).flatten()
    return matrix.apply(torch.sigmoid, picked, row, column)


def _is_usual(call: MatcherCall, labels: Tensor, boxes: Tensor) -> bool:
    """`labels` should be `(boxes,)`, and `boxes` `(boxes, 4)`."""
    predicted = call.predicted
    return bool(
        (boxes.dtype, boxes.device, boxes.shape[1:]) == (torch.float32, predicted.device, (4,))
        and predicted.shape == (len(call.boxes), call.logits.shape[1], 4)
        and predicted.dtype in NARROW
        and call.logits.dtype in NARROW
        and labels.dtype in (torch.int64, torch.int32)
        and [x.shape for x in call.labels] == [x.shape[:1] for x in call.boxes]
    )


@functools.lru_cache(maxsize=None)
def order_of_sum(device: torch.device, by_cdist: bool) -> int:
    """`Rules.partner`, as this device adds up four terms in `cdist`, or else in `sum`."""
    terms = (scrambled(64, 4, seed=5000) / 3).to(device)
    found = torch.cdist(terms, terms[:1] * 0, p=1)[:, 0] if by_cdist else terms.sum(-1)
    return next((x for x in (0, 1, 2) if total(terms.t(), x).equal(found)), 0)

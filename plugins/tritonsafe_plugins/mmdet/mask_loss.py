"""The mask loss of RTMDet-Ins.

Midway, stock averages the number of positives over all ranks. A rank that is rescued must take part
in that exactly once, however far the stock code got, or the ranks would fall out of step.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import (
    Recognizer,
    Runner,
    Traits,
    mentioned,
    reraise_interruption,
    risky_lengths,
    split_rows,
    stock_on_piece,
)
from tritonsafe.plugin import add_note
from tritonsafe_plugins.common.installed import Function, syntax_tree, with_globals
from tritonsafe_plugins.common.mask_loss import loss
from tritonsafe_plugins.common.mask_loss.loss import MaskLossCall, scattered
from tritonsafe_plugins.common.mask_loss.pieces import Piece


def check(method: Function) -> str | None:
    """A probe of code that talks to other ranks would leave them out of step."""
    names = mentioned(syntax_tree(method))
    if "reduce_mean" not in names or names & {"dist", "distributed", "all_reduce", "all_gather"}:
        return "it talks to other ranks in a way of its own"
    return None


class _Average:
    """`reduce_mean`, which remembers its first answer."""

    def __init__(self, reduce_mean: Function) -> None:
        self.reduce_mean = reduce_mean
        self.first: Any = None
        self.has_stock_asked = False

    def for_stock(self, x: Tensor) -> Tensor:
        """The stock code may also come after a rescue that gave up."""
        if self.has_stock_asked:  # a fork may average something else too
            return self.reduce_mean(x)
        self.has_stock_asked = True
        return self.once(x).clone()

    def once(self, x: Tensor) -> Tensor:
        if self.first is None:
            self.first = self.reduce_mean(x)
        return self.first


@dataclass(eq=False)
class RtmdetMaskCall(MaskLossCall):
    """Its `features` and `weights` have the images first."""

    batch_variable = "batch_data_samples"

    #: For each image: its `SamplingResult`, and its `InstanceData`.
    samples: Sequence[Any]
    truth: Sequence[Any]
    #: What stands for `reduce_mean`: in the stock code, and in a rescue.
    reduce_mean: Function
    reduce_once: Function

    def stock(self) -> Any:
        function = with_globals(self.function, {"reduce_mean": self.reduce_mean})
        return function(self.owner, self.features, self.weights, self.samples, self.truth)

    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        enlarged = (self.owner.prior_generator.strides[0][0] / self.owner.mask_loss_stride) ** 2
        return (190 + 16 * enlarged, 48) if has_gradients else (60 + 18 * enlarged, 70)

    def pieces(self, most: int) -> Iterator[Piece]:
        mean = self.reduce_once(self.features.new_tensor([sum(self.counts)]))
        for image, count in enumerate(self.counts):
            one = slice(image, image + 1)
            for rows in split_rows(count, most, avoid=risky_lengths(self.features)):
                yield Piece((one, one), partial(self._share, image, rows, mean))

    def _share(
        self, image: int, rows: slice, mean: Tensor, features: Tensor, weights: Tensor
    ) -> Tensor:
        """Each piece divides by the whole's `mean`, which it may ask for once."""
        names = "pos_priors", "pos_inds", "pos_assigned_gt_inds"
        sample = SimpleNamespace(**{x: getattr(self.samples[image], x)[rows] for x in names})
        answers = [mean.clone()]
        piece = replace(
            self,
            features=features,
            weights=weights,
            counts=[len(sample.pos_inds)],
            samples=[sample],
            truth=[self.truth[image]],
            reduce_mean=lambda _: answers.pop(),
        )
        return stock_on_piece(piece)


def read(
    function: FunctionType,
    head: Any,
    features: Tensor,
    weights: Tensor,
    samples: Sequence[Any],
    truth: Sequence[Any],
) -> RtmdetMaskCall:
    counts = [len(sample.pos_inds) for sample in samples]
    reduce_mean = function.__globals__["reduce_mean"]
    batch = features, weights, counts, samples, truth
    return RtmdetMaskCall(function, head, *batch, reduce_mean, reduce_mean)


def run(runner: Runner[RtmdetMaskCall], call: RtmdetMaskCall, stock: Callable[[], Any]) -> Any:
    average = _Average(call.reduce_mean)
    call = replace(call, reduce_mean=average.for_stock, reduce_once=average.once)
    try:
        return loss.with_backward_watched(runner, call, stock)
    except Exception as error:
        reraise_interruption(error)
        if average.first is not None:  # with a note, the stock code is not run again
            add_note(error, "this mask loss had already been averaged over the ranks")
        raise


def _probes(call: RtmdetMaskCall, _: Traits, __: torch.device) -> Iterator[RtmdetMaskCall]:
    """Three images, with many positives, none and a few, and no other rank."""
    head, counts, samples, truth = call.owner, [21, 0, 3], [], []
    stride = head.prior_generator.strides[0][0]
    for seed, count in enumerate(counts):
        anchors = scattered(30, seed=seed).argsort()[:count]
        points = torch.stack([anchors % 6, anchors // 6], 1).float() * stride
        samples.append(
            SimpleNamespace(
                pos_priors=torch.cat([points, torch.full_like(points, stride)], 1),
                pos_inds=anchors,
                pos_assigned_gt_inds=anchors % 3,
            )
        )
        masks = scattered(min(count, 3), 5 * stride, 6 * stride, seed=seed) > 0
        truth.append(SimpleNamespace(masks=masks))
    features = scattered(3, head.num_prototypes, 5, 6, seed=3).requires_grad_()
    weights = (scattered(3, 30, head.num_gen_params, seed=4) / 2).requires_grad_()
    batch = features, weights, counts, samples, truth
    yield RtmdetMaskCall(call.function, head, *batch, torch.clone, torch.clone)


RECOGNIZER = Recognizer(probes=_probes, tolerance=loss.TOLERANCE)

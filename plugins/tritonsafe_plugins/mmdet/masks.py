"""The mask loss of RTMDet-Ins.

Midway, stock averages the number of positives over all ranks. A rank that is rescued must take part
in that exactly once, however far the stock code got, or the ranks would fall out of step.
"""

from __future__ import annotations

from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from tritonsafe._patches.expect import mentioned
from tritonsafe._patches.pieces.chunking import risky_lengths, runs
from tritonsafe.plugin import add_note
from tritonsafe_kernels.errors import reraise_interruption
from tritonsafe_plugins.common import checks
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.mask_loss.loss import MaskLoss, scattered
from tritonsafe_plugins.common.mask_loss.pieces import Piece

Function = Callable[..., Any]


def check(method: Function) -> str | None:
    """A probe of code that talks to other ranks would leave them out of step."""
    names = mentioned(checks.definition(method))
    is_odd = (
        names & {"dist", "distributed", "all_reduce", "all_gather"} or "reduce_mean" not in names
    )
    return "it talks to other ranks in a way of its own" if is_odd else None


class _Average:
    """`reduce_mean`, which remembers its first answer."""

    def __init__(self, reduce_mean: Function) -> None:
        self.reduce_mean = reduce_mean
        self.first: Any = None
        self.has_stock_asked = False

    def for_stock(self, x: Tensor) -> Any:
        """The stock code may also come after a rescue that gave up."""
        if self.has_stock_asked:  # a fork may average something else too
            return self.reduce_mean(x)
        self.has_stock_asked = True
        return self.once(x).clone()

    def once(self, x: Tensor) -> Any:
        if self.first is None:
            self.first = self.reduce_mean(x)
        return self.first


class RtmdetMaskLoss(MaskLoss):
    """It is also given what stands for `reduce_mean`: in the stock code, and `once` in a rescue."""

    batch_variable = "batch_data_samples"

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        average = _Average(self.method.__globals__["reduce_mean"])
        counts = [len(sample.pos_inds) for sample in given.samples]
        given = given.but(counts=counts, reduce_mean=average.for_stock, once=average.once)
        try:
            return super().run(given, as_called)
        except Exception as error:
            reraise_interruption(error)
            if average.first is not None:  # with a note, the error is not met by another stock call
                add_note(error, "this mask loss had already been averaged over the ranks")
            raise

    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        enlarged = (self.owner.prior_generator.strides[0][0] / self.owner.mask_loss_stride) ** 2
        return (190 + 16 * enlarged, 48) if has_gradients else (60 + 18 * enlarged, 70)

    def stock(self, *args: Any) -> Any:
        (features, weights, given), method = args, self.method
        scope = {**method.__globals__, "reduce_mean": given.reduce_mean}
        function = FunctionType(
            method.__code__, scope, None, method.__defaults__, method.__closure__
        )
        return function(self.owner, features, weights, given.samples, given.truth)

    def pieces(self, stock: Function, most: int, given: Given) -> Iterator[Piece]:
        """Each piece divides by the whole's average, which it may ask for once."""
        mean = given.once(given.features.new_tensor([sum(given.counts)]))

        def share(sample: Any, truth: Any, run: slice, *inputs: Tensor) -> Any:
            names = "pos_priors", "pos_inds", "pos_assigned_gt_inds"
            part = SimpleNamespace(**{name: getattr(sample, name)[run] for name in names})
            one, answers = Given(samples=[part], truth=[truth]), [mean.clone()]
            return stock(
                *inputs, one.but(counts=[len(part.pos_inds)], reduce_mean=lambda _: answers.pop())
            )

        for image, count in enumerate(given.counts):
            rows = slice(image, image + 1)
            for run in runs(count, most, avoid=risky_lengths(given.features)):
                yield Piece(
                    (rows, rows), partial(share, given.samples[image], given.truth[image], run)
                )

    def probes(self) -> Iterator[tuple[Any, ...]]:
        """Three images, with many positives, none and a few, and no other rank."""
        head, counts, samples, truth = self.owner, [21, 0, 3], [], []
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
        features = scattered(3, head.num_prototypes, 5, 6, seed=3)
        kernels = scattered(3, 30, head.num_gen_params, seed=4) / 2
        given = Given(features=features, counts=counts, samples=samples, truth=truth)
        given.reduce_mean = given.once = torch.clone
        yield features.requires_grad_(), kernels.requires_grad_(), given

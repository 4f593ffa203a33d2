"""The mask loss of RTMDet-Ins.

Midway, stock averages the number of positives over all ranks. A rank that is rescued must take part
in that exactly once, however far the stock code got, or the ranks would fall out of step.
"""

from __future__ import annotations

from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from tritonsafe.plugin import add_note, expect
from tritonsafe_kernels.errors import reraise_interruption
from tritonsafe_plugins._families.assigner import names_in
from tritonsafe_plugins._families.mask_loss.loss import MaskLoss, scattered
from tritonsafe_plugins._families.mask_loss.pieces import Piece, runs

Function = Callable[..., Any]

_PARAMETERS = "self mask_feats flatten_kernels sampling_results_list batch_gt_instances"


def check(method: Function) -> str | None:
    if {"dist", "distributed", "all_reduce", "all_gather"} & set(names_in(method)):
        return "it talks to other ranks in a way of its own"
    return expect(params=_PARAMETERS, uses="reduce_mean")(method)


def loss(
    stock: Function, head: Any, features: Tensor, kernels: Tensor, samples: Any, truth: Any
) -> Any:
    substitute, average = _RtmdetIns(stock, head), _Average(stock.__globals__["reduce_mean"])
    counts = [len(sample.pos_inds) for sample in samples]
    batch = _Batch(counts, samples, truth, average.for_stock, average.once)
    if substitute.stock_bytes(features, kernels, batch) < substitute.least_bytes:
        return stock(head, features, kernels, samples, truth)
    try:
        return substitute.run(features, kernels, batch)
    except Exception as error:
        reraise_interruption(error)
        if average.first is not None:  # with a note, the error is not met by another stock call
            add_note(error, "this mask loss had already been averaged over the ranks")
        raise


def example(stock: Function) -> MaskLoss:
    return _RtmdetIns(stock, None)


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


class _Batch(NamedTuple):
    counts: list[int]
    samples: Sequence[Any]
    truth: Sequence[Any]
    #: What stands for `reduce_mean` in the stock code, and in a rescue. By default, one rank's.
    reduce_mean: Function = torch.clone
    average_once: Function = torch.clone


class _RtmdetIns(MaskLoss):
    batch_variable = "batch_data_samples"

    def __init__(self, method: Function, head: Any) -> None:
        self.method, self.head = method, head

    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        enlarged = (self.head.prior_generator.strides[0][0] / self.head.mask_loss_stride) ** 2
        return (190 + 16 * enlarged, 48) if has_gradients else (60 + 18 * enlarged, 70)

    def stock(self, features: Tensor, kernels: Tensor, batch: _Batch) -> Any:
        method = self.method
        scope = {**method.__globals__, "reduce_mean": batch.reduce_mean}
        function = FunctionType(method.__code__, scope, closure=method.__closure__)
        return function(self.head, features, kernels, batch.samples, batch.truth)

    def pieces(
        self, stock: Function, most: int, features: Tensor, batch: _Batch
    ) -> Iterator[Piece]:
        """Each piece divides by the whole's average, which it may ask for once."""
        mean = batch.average_once(features.new_tensor([sum(batch.counts)]))

        def share(sample: Any, truth: Any, run: slice, *inputs: Tensor) -> Any:
            part = SimpleNamespace(
                pos_priors=sample.pos_priors[run],
                pos_inds=sample.pos_inds[run],
                pos_assigned_gt_inds=sample.pos_assigned_gt_inds[run],
            )
            answers = [mean.clone()]
            one = _Batch([len(part.pos_inds)], [part], [truth], lambda _: answers.pop())
            return stock(*inputs, one)

        for image, (count, sample, truth) in enumerate(
            zip(batch.counts, batch.samples, batch.truth)
        ):
            rows = slice(image, image + 1)
            for run in runs(count, most):
                yield Piece((rows, rows), partial(share, sample, truth, run))

    def probes(self) -> Iterator[tuple[Any, ...]]:
        """Three images, with many positives, none and a few, and no other rank."""
        head, counts, samples, truth = self.head, [21, 0, 3], [], []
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
        yield features.requires_grad_(), kernels.requires_grad_(), _Batch(counts, samples, truth)

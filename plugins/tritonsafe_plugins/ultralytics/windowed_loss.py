"""The segment loss on a CPU, with its work on pixels done only inside each positive's box.

Stock takes the cross-entropy of every pixel for every positive, and then crops nearly all of it
away. Sums and matrix products round by their shapes, so those still have every pixel, and the loss
and its gradients have stock's bits.

The installed loop over the images runs as it is, with our `single_mask_loss` and our labels.
"""

from __future__ import annotations

import copy
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tritonsafe.experimental import Implementation, KnownCode, Recognizer, Runner, Traits, ignoring
from tritonsafe_plugins.common.installed import Function
from tritonsafe_plugins.common.mask_loss.loss import with_backward_watched
from tritonsafe_plugins.common.rounding import Matrix
from tritonsafe_plugins.ultralytics import mask_loss
from tritonsafe_plugins.ultralytics.cropping import kept_windows
from tritonsafe_plugins.ultralytics.logits import Product, empty_floats, is_plain_float32
from tritonsafe_plugins.ultralytics.mask_loss import BatchCall

#: An image with fewer is left to stock. Some releases crop those by another rule.
_FEWEST_POSITIVES = 50

#: So is one whose boxes cover more of it than this on average, since a listed pixel costs more.
_MOST_COVERED = 1 / 8

#: Stock's loss is NaN if any pixel's is not finite. Below this, none can overflow.
_LARGEST_INPUT = 1e9


@dataclass(eq=False)
class _Call(BatchCall):
    def stock(self) -> Any:
        return self.result_of(BatchCall.stock)

    def result_of(self, loss: Callable[[_Call], Tensor]) -> Any:
        """That of a probe has the gradients too, which no trial compares."""
        if not self.is_probe:
            return loss(self)
        with torch.inference_mode(False), torch.enable_grad():
            value = loss(self)
            return value, *torch.autograd.grad(value * 0.3, [self.features, self.weights])

    def is_exact(self) -> bool:
        return (
            is_plain_float32(self.features, self.weights, self.masks, self.boxes)
            and self.masks.shape[1:] == self.features.shape[2:]
            and not (self.masks.requires_grad or _has_saved_tensor_hooks())
            and RECOGNIZER.is_known(self)
        )


def _has_saved_tensor_hooks() -> bool:
    """They may round what they save, or, as checkpointing does, need the same tensors twice."""
    without_hooks = getattr(torch.autograd.graph, "disable_saved_tensors_hooks", nullcontext)
    with ignoring(RuntimeError), without_hooks("tritonsafe is looking for hooks"):
        return False
    return True


def run(runner: Runner[BatchCall], call: BatchCall, stock: Callable[[], Any]) -> Any:
    """For `around`. Ours runs in the place of stock's whole loss, so it has the same rescues."""
    return with_backward_watched(runner, call, stock, whole=_whole)


def _whole(call: BatchCall) -> Any:
    if call.features.device.type != "cpu" or max(call.counts) < _FEWEST_POSITIVES:
        return call.stock()
    return _RUNNER.run(_Call(**vars(call)))


def in_windows(call: _Call, _: Traits) -> Any:
    return call.result_of(_of_batch)


def _of_batch(call: _Call) -> Tensor:
    owner = copy.copy(call.owner)
    owner.single_mask_loss = partial(_of_image, call.owner.single_mask_loss)
    truth: Any = _Truth(call.masks, torch.arange(len(call.masks), device="cpu"))
    loss: Tensor = BatchCall.stock(replace(call, owner=owner, masks=truth))
    return loss


@dataclass(eq=False)
class _Truth:
    """Stands for `masks[rows]`, or for `masks[rows] == numbers` as floats, and makes neither."""

    #: `(n, height, width)`.
    masks: Tensor
    #: `(positives,)`, or one number for all of them.
    rows: Tensor
    #: `(positives, 1, 1)`.
    numbers: Tensor | None = None

    def __getitem__(self, key: Any) -> _Truth:
        return replace(self, rows=self.rows[key])

    def __eq__(self, numbers: Any) -> Any:
        return replace(self, numbers=numbers)

    def float(self) -> _Truth:
        return self

    def whole(self) -> Tensor:
        """`(positives, height, width)`."""
        masks = self.masks[self.rows]
        return masks if self.numbers is None else (masks == self.numbers).float()

    def at(self, pixels: _Pixels) -> Tensor:
        """`(pixels,)`."""
        if self.numbers is None:
            return self.masks.flatten(1)[self.rows[pixels.mask], pixels.place]
        found = self.masks[self.rows].flatten().index_select(0, pixels.place)
        return (found == self.numbers.view(-1).float().index_select(0, pixels.mask)).float()

    def largest(self) -> Tensor:
        """No label's pixel is further from zero."""
        return _largest(self.masks[self.rows.unique()])


class _Pixels(NamedTuple):
    """Some pixels of a stack of masks. Each is `(pixels,)`."""

    mask: Tensor
    #: Within its mask, and within the whole stack, both row by row.
    place: Tensor
    offset: Tensor


def _of_image(
    stock: Function, truth: _Truth, weights: Tensor, features: Tensor, boxes: Tensor, areas: Tensor
) -> Any:
    """`weights` are `(positives, channels)`, and `boxes` are in the pixels of `features`."""
    count, (channels, height, width) = len(weights), features.shape
    firsts, ends = kept_windows(boxes, (height, width)).chunk(2, 1)
    sides = ends - firsts
    if not (
        count >= _FEWEST_POSITIVES
        and min(features.shape) > 1  # `einsum` has other ways for an axis of one
        and sides.prod(1).sum() <= _MOST_COVERED * count * height * width
        and all(
            x < _LARGEST_INPUT for x in (_largest(weights), _largest(features), truth.largest())
        )
    ):
        return stock(truth.whole(), weights, features, boxes, areas)

    def means_of_all_pixels(logits: Tensor) -> Any:
        losses = F.binary_cross_entropy_with_logits(logits, truth.whole(), reduction="none")
        return stock.__globals__["crop_mask"](losses, boxes).mean((1, 2))

    pixels = _pixels_in(firsts, sides, height, width)
    logits = Product.apply(weights[None], features.reshape(1, channels, -1))
    logits = logits.view(count, height, width)
    return (_Means.apply(logits, pixels, truth.at(pixels), means_of_all_pixels) / areas).sum()


def _largest(x: Tensor) -> Tensor:
    return torch.maximum(x.detach().max(), -x.detach().min())


def _pixels_in(firsts: Tensor, sides: Tensor, height: int, width: int) -> _Pixels:
    """Those of one window of each mask. `firsts` and `sides` are `(masks, 2)`, with x first."""
    (left, top), (widths, heights) = firsts.numpy().T, sides.numpy().T
    of_row = np.repeat(np.arange(len(firsts)), heights)
    place = _ranges(_ranges(top, heights) * width + left[of_row], widths[of_row])
    mask = np.repeat(np.arange(len(firsts)), widths * heights)
    return _Pixels(*map(torch.from_numpy, (mask, place, mask * (height * width) + place)))


def _ranges(starts: Any, lengths: Any) -> Any:
    """Each `range(start, start + length)`, in one array."""
    found = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    found += np.arange(len(found))
    return found


class _Means(torch.autograd.Function):
    """From `(positives, height, width)` logits to the `(positives,)` means of their losses."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, pixels: _Pixels, truth: Tensor, of_all_pixels: Function
    ) -> Tensor:
        ctx.save_for_backward(logits, truth, *pixels)
        ctx.of_all_pixels = of_all_pixels
        inside = logits.view(-1).index_select(0, pixels.offset)
        losses = F.binary_cross_entropy_with_logits(inside, truth, reduction="none")
        return _among_zeros(losses, pixels, logits.shape).mean((1, 2))

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        logits, truth, *saved = ctx.saved_tensors
        pixels, has_graph = _Pixels(*saved), torch.is_grad_enabled()
        if has_graph or not scales.isfinite().all():  # a cropped pixel's gradient is then NaN
            with torch.enable_grad():
                means = ctx.of_all_pixels(logits)
            (found,) = torch.autograd.grad(means, logits, scales, create_graph=has_graph)
            return found, None, None, None
        size = logits[0].numel()
        inside = logits.view(-1).index_select(0, pixels.offset)
        found = Matrix(len(logits), size).apply(torch.sigmoid, inside, pixels.mask, pixels.place)
        found = (found - truth) * (scales / size).index_select(0, pixels.mask)
        return _among_zeros(found, pixels, logits.shape), None, None, None


def _among_zeros(values: Tensor, pixels: _Pixels, shape: torch.Size) -> Tensor:
    found = empty_floats(shape).zero_()
    found.view(-1).scatter_(0, pixels.offset, values)
    return found


def _probes(call: _Call, _: Traits, __: torch.device) -> Iterator[_Call]:
    """Half of the boxes have their edges exactly on pixels."""
    with torch.inference_mode(False):
        small = mask_loss.spread_out(mask_loss.probe(call))
        small.boxes[:, ::2] = (small.boxes[:, ::2] / 4).round() * 4
    yield small


RECOGNIZER: Recognizer[_Call] = Recognizer(
    known=KnownCode(__name__, "mask_loss"),
    methods=("single_mask_loss",),
    settings=lambda call: call.has_maps,
    ignored=("xyxy2xywh",),  # the installed loop calls it for ours too
    probes=_probes,
)

_RUNNER: Runner[_Call] = Runner([Implementation(in_windows, RECOGNIZER)])

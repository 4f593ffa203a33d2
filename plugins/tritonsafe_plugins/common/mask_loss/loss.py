"""The `Adapter` that each mask loss starts from."""

from __future__ import annotations

import abc
import copy
import math
from typing import Any, Callable, Iterable, NoReturn

import torch
from torch import Tensor

from tritonsafe._patches.pieces.chunking import shrinking
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import batches
from tritonsafe_plugins.common.adapter import Adapter
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.mask_loss import backward
from tritonsafe_plugins.common.mask_loss.pieces import Piece, total
from tritonsafe_plugins.common.scenes import scrambled


class MaskLoss(Adapter):
    """The installed loss while it fits, and else the same loss on some positives at a time.

    It is given the mask `features`, each anchor's `weights` for them, and the `counts` of each
    image's positives. No code need be known, since the probes show whether a fork's pieces add up.
    A loss that needs under `least_bytes` is left to the stock code, and is not rescued.
    """

    op, tolerance, least_bytes, has_trials = "mask_loss", 1e-4, 2**25, False
    #: The callers' variable from which the plugin's `images` reads the batch.
    batch_variable = "batch"

    @abc.abstractmethod
    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        """Stock's peak for each pixel of the features, as measured for float32.

        The first is for each positive of the batch, and the second for each of its fullest image.
        """

    @abc.abstractmethod
    def pieces(self, stock: Callable[..., Tensor], most: int, given: Given) -> Iterable[Piece]:
        """Pieces of up to `most` positives, whose losses add up to the whole's."""

    @staticmethod
    def usual_owner(kind: Any) -> None:
        """`status` needs none, since there is no fast tier."""

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        """The two inputs that have gradients are arguments of their own."""
        inputs = given.features, given.weights
        if self.stock_bytes(*inputs, given) < self.least_bytes:
            return self(*inputs, given, as_called=as_called)
        batch = batches.Recalled(self.batch_variable)

        def rescue_backward(error: Exception, *inputs: Tensor) -> Any:
            with batch.again():
                return self.rescue(error, *inputs, given)

        def stock() -> Any:
            return backward.watched(lambda *x: self.stock(*x, given), rescue_backward, inputs)

        return self(*inputs, given, as_called=stock)

    def stock(self, *args: Any) -> Any:
        return super().stock(args[2].but(features=args[0], weights=args[1]))

    def rescue(self, error: Exception, *args: Any) -> Any:
        """The result, for a call whose stock code has already run out of memory."""

        def fail() -> NoReturn:
            raise copy.copy(error)

        self.least_bytes = 0
        return self(*args, as_called=fail)

    def ours(self, *args: Any) -> NoReturn:
        raise Mismatch("tritonsafe has no mask loss of its own")

    def stock_bytes(self, features: Tensor, weights: Tensor, given: Given) -> float:
        is_trained = features.requires_grad or weights.requires_grad
        of_batch, of_fullest = self.bytes_per_pixel(is_trained and torch.is_grad_enabled())
        per_pixel = of_batch * sum(given.counts) + of_fullest * max(given.counts, default=0)
        return per_pixel * features.shape[-2] * features.shape[-1]

    def describe(self, features: Tensor, weights: Tensor, given: Given) -> str:
        height, width = features.shape[-2:]
        return f"{sum(given.counts):,} positives on {height} x {width} mask features"

    def box_count(self, *_: Any) -> float:
        return math.inf

    def in_pieces(self, stock: Callable[..., Tensor], scratch: int, *args: Any) -> Tensor:
        features, _, given = args
        each = sum(self.bytes_per_pixel(has_gradients=True)) * math.prod(features.shape[-2:])
        count = min(int(scratch / each), max(given.counts))
        return shrinking(
            lambda most: total(self.pieces(stock, most, given), args[:2]),
            count,
            each,
            features.device,
        )


def scattered(*shape: int, seed: int) -> Tensor:
    """For probes: the same numbers from -1 to 1 each time."""
    return scrambled(*shape, seed=1000 * (seed + 1)) * 2 - 1

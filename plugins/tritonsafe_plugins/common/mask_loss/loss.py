"""The installed mask loss while it fits, and else the same loss on some positives at a time.

No code need be known, since the probes show whether a fork's pieces add up.
"""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any, Callable, ClassVar, Iterable

import torch
from torch import Tensor

from tritonsafe.experimental import Call, Recalled, Runner, run_in_pieces
from tritonsafe_plugins.common.mask_loss import backward
from tritonsafe_plugins.common.mask_loss.pieces import Piece, total
from tritonsafe_plugins.common.scenes import scrambled

#: For `Recognizer.tolerance`.
TOLERANCE = 1e-4


@dataclass(eq=False)
class MaskLossCall(Call):
    op = "mask_loss"
    min_bytes = 2**25
    #: The callers' variable from which the plugin's `images` reads the batch.
    batch_variable: ClassVar[str] = "batch"

    #: `(..., channels, height, width)`. This and `weights` are the inputs that have gradients.
    features: Tensor
    #: `(..., anchors, n)`: how each anchor combines the features into its mask.
    weights: Tensor
    #: The positives of each image.
    counts: list[int]

    @abc.abstractmethod
    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        """Stock's peak for each pixel of the features, as measured for float32.

        The first is for each positive of the batch, and the second for each of its fullest image.
        """

    @abc.abstractmethod
    def pieces(self, most: int) -> Iterable[Piece]:
        """Pieces of up to `most` positives, whose losses add up to the whole's."""

    def peak_bytes(self) -> float:
        is_trained = self.features.requires_grad or self.weights.requires_grad
        of_batch, of_fullest = self.bytes_per_pixel(is_trained and torch.is_grad_enabled())
        per_pixel = of_batch * sum(self.counts) + of_fullest * max(self.counts, default=0)
        return per_pixel * math.prod(self.features.shape[-2:])

    def describe(self) -> str:
        height, width = self.features.shape[-2:]
        return f"{sum(self.counts):,} positives on {height} x {width} mask features"

    def box_count(self) -> float:
        return math.inf


def loss_in_pieces(call: MaskLossCall) -> Tensor:
    pixels = math.prod(call.features.shape[-2:])
    positive_bytes = sum(call.bytes_per_pixel(has_gradients=True)) * pixels

    def attempt(most: int) -> Tensor:
        return total(call.pieces(most), [call.features, call.weights])

    return run_in_pieces(attempt, max(call.counts), positive_bytes, call.features.device)


def with_backward_watched(
    runner: Runner[Any],
    call: MaskLossCall,
    stock: Callable[[], Any],
    whole: Callable[[Any], Any] = methodcaller("stock"),
) -> Any:
    """For `around`: the loss is rescued too if only its backward pass runs out of memory.

    `whole` gives the loss of a large call that fits, with stock's bits.
    """
    if call.peak_bytes() < call.min_bytes:
        return runner.run(call, stock)
    batch = Recalled(call.batch_variable)

    def forward(features: Tensor, weights: Tensor) -> Any:
        return whole(replace(call, features=features, weights=weights))

    def rescue(error: Exception, features: Tensor, weights: Tensor) -> Any:
        with batch.again():
            return runner.rescue_after(error, replace(call, features=features, weights=weights))

    return runner.run(
        call, lambda: backward.watched(forward, rescue, [call.features, call.weights])
    )


def scattered(*shape: int, seed: int) -> Tensor:
    """For probes: the same numbers from -1 to 1 each time."""
    return scrambled(*shape, seed=1000 * (seed + 1)) * 2 - 1

"""The `Substitute` that each mask loss starts from."""

from __future__ import annotations

import abc
import copy
import math
from typing import Any, Callable, Iterable, NoReturn

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch, Substitute
from tritonsafe_kernels.errors import is_out_of_memory
from tritonsafe_plugins._adapters import batches as _batches
from tritonsafe_plugins._families.mask_loss import backward, pieces
from tritonsafe_plugins._families.matching import probes as _probes

TOO_LARGE = "it holds a mask for each positive, several times over, until the backward pass"


class MaskLoss(Substitute):
    """The installed loss while it fits, and else the same loss on some positives at a time.

    The arguments are the mask features, each anchor's weights for them, and the targets. Those have
    `counts`, the number of positives in each image. No code need be known, since the probes show
    whether a fork's pieces add up.
    """

    op = "mask_loss"
    tolerance = 1e-4
    least_bytes = 2**25
    #: The callers' variable from which the plugin's `images` reads the batch.
    batch_variable = "batch"

    @abc.abstractmethod
    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        """Stock's peak for each pixel of the features, as measured for float32.

        The first is for each positive of the batch, and the second for each of its fullest image.
        """

    @abc.abstractmethod
    def pieces(
        self, stock: Callable[..., Tensor], most: int, features: Tensor, targets: Any
    ) -> Iterable[pieces.Piece]:
        """Pieces of up to `most` positives, whose losses add up to the whole's."""

    def run(self, features: Tensor, weights: Tensor, targets: Any) -> Any:
        if self.stock_bytes(features, weights, targets) < self.least_bytes:
            return self(features, weights, targets)
        batch = _batches.Recalled(self.batch_variable)

        def rescue_backward(error: Exception, *inputs: Tensor) -> Any:
            with batch.again():
                return self.rescue(error, *inputs, targets)

        def stock() -> Any:
            inputs = features, weights
            return backward.watched(
                lambda *given: self.stock(*given, targets), rescue_backward, inputs
            )

        return self(features, weights, targets, as_called=stock)

    def rescue(self, error: Exception, *args: Any) -> Any:
        """The result, for a call whose stock code has already run out of memory."""

        def fail() -> NoReturn:
            raise copy.copy(error)

        self.least_bytes = 0
        return self(*args, as_called=fail)

    def code(self) -> dict[str, Any]:
        return {}

    def ours(self, *args: Any) -> NoReturn:
        raise Mismatch("tritonsafe has no mask loss of its own")

    def stock_bytes(self, features: Tensor, weights: Tensor, targets: Any) -> float:
        has_gradients = torch.is_grad_enabled() and (
            features.requires_grad or weights.requires_grad
        )
        of_batch, of_fullest = self.bytes_per_pixel(has_gradients)
        per_pixel = of_batch * sum(targets.counts) + of_fullest * max(targets.counts, default=0)
        return per_pixel * features.shape[-2] * features.shape[-1]

    def describe(self, features: Tensor, weights: Tensor, targets: Any) -> str:
        height, width = features.shape[-2:]
        return f"{sum(targets.counts):,} positives on {height} x {width} mask features"

    def box_count(self, *_: Any) -> float:
        return math.inf

    def in_pieces(self, stock: Callable[..., Tensor], scratch: int, *args: Any) -> Tensor:
        """Less than the scratch bound may be left, so pieces that fail are made smaller."""
        features, _, targets = args
        each = (
            sum(self.bytes_per_pixel(has_gradients=True)) * features.shape[-2] * features.shape[-1]
        )
        most = max(1, min(int(scratch / each), max(targets.counts)))
        while True:
            try:
                return pieces.total(self.pieces(stock, most, features, targets), args[:2])
            except (RuntimeError, MemoryError) as error:
                if most == 1 or not is_out_of_memory(error):
                    raise
            most = max(1, most // 4)


def scattered(*shape: int, seed: int) -> Tensor:
    """For probes: the same numbers from -1 to 1 each time."""
    return _probes.scrambled(*shape, seed=1000 * (seed + 1)) * 2 - 1

"""What the adapters share that take over a head's loop through its images."""

from __future__ import annotations

import abc
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from tritonsafe._ops.fused import DYNAMIC_K
from tritonsafe.plugin import count_boxes
from tritonsafe_kernels.claims.fallback import MOST
from tritonsafe_kernels.dynamic_k.costs import LARGEST_K
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.dynamic_k import algorithm
from tritonsafe_plugins.common.fused import NARROW, Fused


class FusedHead(Fused):
    """It is given `predicted`, whose first two axes are the images and the anchors."""

    kernel = DYNAMIC_K

    @abc.abstractmethod
    def box_counts(self, given: Given) -> Sequence[int]:
        """Those of each image."""

    @abc.abstractmethod
    def most(self, given: Given) -> int:
        """The number of IoUs that give k, or 0 if the kernels do not suit the call."""

    def ks(self, given: Given) -> Iterable[int]:
        predicted = given.predicted
        is_usual = (
            predicted.dim() == 3
            and predicted.dtype in NARROW
            and 0 < len(predicted) * predicted.shape[1] <= MOST
            and algorithm.has_float32_penalties()
            and algorithm.adds_as_stock_does(self.owner.num_classes, predicted.device)
        )
        most = self.most(given) if is_usual else 0
        # Past LARGEST_K this has a k whose ties are not known, which leaves the call with a reason.
        return range(1, max(most, LARGEST_K) + 1) if most > 0 else ()

    def methods(self, names: str) -> dict[str, Any]:
        """Only those in force, since no known one calls the one that it overrides."""
        found = {name: getattr(self.owner, name, None) for name in names.split()}
        return {name: without_no_grad(x) for name, x in found.items() if x is not None}

    def stock_bytes(self, given: Given) -> float:
        """That of the fullest image, since stock takes one at a time."""
        _, boxes, anchors = self.shape(given)
        return self.need.stock(boxes, anchors, self.owner.num_classes)

    def finish(self, given: Given) -> None:
        for count in self.box_counts(given):
            count_boxes(count)


def without_no_grad(function: Any) -> Any:
    """The function under that decorator. Any other may change the result, and stays."""
    is_torchs = getattr(function, "__globals__", {}).get("__name__") == "torch.utils._contextlib"
    return function.__wrapped__ if is_torchs else function


def places_of(mask: Tensor, count: int) -> Any:
    """`mask.flatten().nonzero()` with no host sync, where their `count` is known."""
    wanted = torch.arange(1, count + 1, device=mask.device)
    return torch.searchsorted(mask.flatten().cumsum(0), wanted)


def class_targets(labels: Tensor, ious: Tensor, classes: int) -> Tensor:
    """One-hot, without the scatter that `deterministic=True` turns into a sort."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)) * ious[:, None]

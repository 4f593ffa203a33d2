"""What the fused code shares that takes over a head's loop through its images, for a dynamic k."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from tritonsafe.experimental import DYNAMIC_K
from tritonsafe_kernels.claims.fallback import MOST
from tritonsafe_kernels.dynamic_k.costs import LARGEST_K, Batch, Rules
from tritonsafe_plugins.common import dynamic_k
from tritonsafe_plugins.common.assigners import NARROW


def suits_kernels(predicted: Tensor, classes: int) -> bool:
    """`predicted` should be `(images, anchors, ...)`."""
    return (
        predicted.dim() == 3
        and predicted.dtype in NARROW
        and 0 < len(predicted) * predicted.shape[1] <= MOST
        and dynamic_k.has_float32_penalties()
        and dynamic_k.adds_as_stock_does(classes, predicted.device)
    )


def topk_sizes(most: int) -> Iterable[int]:
    """For `fused`, where a box's k is the sum of its `most` best IoUs.

    Past `LARGEST_K` this has a k whose ties are not known, which declines the call with a reason.
    """
    return range(1, max(most, LARGEST_K) + 1) if most > 0 else ()


def launch(batch: Batch, rules: Rules) -> Any:
    """The kernels' `Targets`."""
    return DYNAMIC_K("triton", batch.scores.device, batch, rules)


def flat_nonzero(mask: Tensor, count: int) -> Tensor:
    """The `(count,)` indices of `mask.flatten().nonzero()`, with no host sync."""
    wanted = torch.arange(1, count + 1, device=mask.device)
    return torch.searchsorted(mask.flatten().cumsum(0), wanted)


def class_targets(labels: Tensor, ious: Tensor, classes: int) -> Tensor:
    """From two `(n,)` to `(n, classes)`: each IoU, in its label's column.

    `one_hot` would scatter, which `deterministic=True` turns into a sort.
    """
    return (labels[:, None] == torch.arange(classes, device=labels.device)) * ious[:, None]

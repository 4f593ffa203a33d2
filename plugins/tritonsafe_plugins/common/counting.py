"""When the ops on masks, which only ask whether a pixel is set, have the bits of stock's sums."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.layout import as_array

#: Below this, stock's floats hold the sum of two areas exactly, in any order and also with TF32.
EXACT_PIXELS = 2**23


def is_autocast(device_type: str) -> bool:
    """If so, stock rounds a product of masks to half precision."""
    try:
        return torch.is_autocast_enabled(device_type)
    except TypeError:  # before torch 2.4
        is_cpu = device_type == "cpu"
        return torch.is_autocast_cpu_enabled() if is_cpu else torch.is_autocast_enabled()


def _is_binary(masks: Tensor) -> Tensor:
    if masks.dtype != torch.uint8:
        return ((masks == 0) | (masks == 1)).all()
    if masks.device.type == "cpu":  # torch's threads hang in a forked process
        return torch.from_numpy(np.asarray(as_array(masks).max() <= 1))
    return masks.max() <= 1


def require_binary(*stacks: Tensor) -> None:
    """Stock computes with a pixel's value, or starts a run at each new one. This has one sync."""
    verdicts = [_is_binary(x) for x in stacks if x.dtype != torch.bool and x.numel()]
    if verdicts and not torch.stack([x.to(verdicts[0].device) for x in verdicts]).all():
        raise Mismatch("a mask has other values than 0 and 1")

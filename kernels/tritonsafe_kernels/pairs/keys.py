"""One int64 for each pair, so that a plain maximum also says which pair it is.

The high half orders the values: NaN is greatest, and -0.0 equals 0.0. The low half falls as the
pair's number rises, so the first of equal values wins.
"""

from __future__ import annotations

import torch
from torch import Tensor

NAN_BITS = 0x7FC00000

_LOW_HALF = 2**32 - 1

#: Less than any pair's key. Its number is -1.
NO_PAIR = -(2**63) + _LOW_HALF


def ranks(values: Tensor) -> Tensor:
    """int32s in the order of float32 `values`."""
    bits = values.contiguous().view(torch.int32)
    size, sign = bits & 0x7FFFFFFF, bits >> 31
    return (size ^ sign).sub_(sign).masked_fill_(values.isnan(), NAN_BITS)


def keys(values: Tensor) -> Tensor:
    low = torch.arange(_LOW_HALF - 1, _LOW_HALF - 1 - len(values), -1, device=values.device)
    return low.add_(ranks(values), alpha=2**32)


def numbers(keys: Tensor) -> Tensor:
    """The pair that each key belongs to."""
    return _LOW_HALF - 1 - (keys & _LOW_HALF)

"""The `Substitute` that each of the built-in fast paths starts from."""

from __future__ import annotations

import torch

from tritonsafe.plugin import Substitute

INT_MAX = 2**31 - 1

#: Until torch 2.6, a GPU cannot search more than INT_MAX elements, and may fail just under that.
GPU_SEARCH_HAS_LIMIT = torch.__version__ < (2, 6)  # type: ignore[operator]


class FastPath(Substitute):
    """No size is guessed to be too small: trials decide, and only empty input skips them."""

    has_trials = True
    least_bytes = 1

"""How large a mask torch can search on a GPU."""

import torch

#: Old CUDA builds refuse a mask of 2^31 elements, and fail in other ways somewhat below that.
LARGE_MASK, INT_MAX = 2**30, 2**31 - 1

GPU_SEARCH_HAS_LIMIT = torch.__version__ < (2, 6)  # type: ignore[operator]


def refuses_to_search(x: torch.Tensor) -> bool:
    """Whether torch's own `nonzero` is sure to raise. A CPU has no limit."""
    return x.numel() >= INT_MAX and x.device.type != "cpu" and GPU_SEARCH_HAS_LIMIT

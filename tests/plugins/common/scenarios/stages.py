"""One step of a job, with little memory and then with plenty."""

import gc
import hashlib
import os

import numpy as np
import torch

from support import memory

NO_MEMORY = "out of memory"

_WORDS = "can't allocate memory", "Unable to allocate", "Insufficient memory", "bad_alloc"


def summed_up(x):
    """Small enough to pickle, and equal only for the same bits, shapes and dtypes."""
    if isinstance(x, (torch.Tensor, np.ndarray)):
        values = np.ascontiguousarray(x.detach().numpy() if isinstance(x, torch.Tensor) else x)
        assert values.any(), "a blank result would show nothing"
        return f"{x.dtype} {tuple(x.shape)} {hashlib.sha1(values).hexdigest()}"
    if isinstance(x, dict):
        return {key: summed_up(value) for key, value in x.items()}
    return [summed_up(value) for value in x] if isinstance(x, (list, tuple)) else x


def areas(masks):
    """For results that may round differently in pieces, by a few pixels."""
    return torch.as_tensor(masks).flatten(-2).sum(-1)


def capped(megabytes, call):
    gc.collect()
    try:
        with memory.address_space_limit(megabytes * 10**6):
            return call()
    except Exception as error:
        if "tritonsafe" in _told(error) or not any(x in str(error) for x in _WORDS):
            raise
        return NO_MEMORY


def _told(error):
    return " ".join(map(str, (*error.args, *getattr(error, "__notes__", ()))))


def _costs(megabytes, call):
    """Launches and host syncs with plenty of memory, and for `TEST_COSTS=both` with little."""
    from support import gpu_costs

    found = []
    for way in [call, lambda: capped(megabytes, call)][: 1 + (os.environ["TEST_COSTS"] == "both")]:
        with gpu_costs.counting() as costs:
            way()
        found.append((costs.launches, costs.syncs))
    return found


def both_ways(megabytes, call, view=summed_up):
    if "TEST_COSTS" in os.environ:
        return _costs(megabytes, call)
    results = []
    for way in (lambda: capped(megabytes, call), call):
        torch.manual_seed(1)
        result = way()
        results.append(result if result is NO_MEMORY else view(result))
        del result
    return results


def small_boxes(count, side, seed=0, sizes=(6, 24)):
    chance = torch.Generator().manual_seed(seed)
    size = torch.rand(count, 2, generator=chance) * (sizes[1] - sizes[0]) + sizes[0]
    low = torch.rand(count, 2, generator=chance) * (side - size)
    return torch.cat([low, low + size], 1)


def filled(boxes, side):
    """Each box's mask, as bytes."""
    steps = torch.arange(side)
    x, y = ((steps >= boxes[:, i, None]) & (steps < boxes[:, i + 2, None]) for i in (0, 1))
    return (y[:, :, None] & x[:, None]).view(torch.uint8)

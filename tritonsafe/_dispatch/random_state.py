"""Running code a second time without disturbing the run's random numbers."""

from __future__ import annotations

import contextlib
import random
from typing import Any, Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor


class State(NamedTuple):
    python: Any
    numpy: Any
    cpu: Tensor
    #: Of the current GPU, if one has been used.
    gpu: Tensor | None


def now() -> State:
    gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return State(random.getstate(), np.random.get_state(), torch.get_rng_state(), gpu)


def _restore(state: State) -> None:
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    torch.set_rng_state(state.cpu)
    if state.gpu is not None:
        torch.cuda.set_rng_state(state.gpu)


@contextlib.contextmanager
def replayed(state: State) -> Iterator[None]:
    """Within this, random numbers start from `state`. Afterwards they go on where they were."""
    outer = now()
    _restore(state)
    try:
        yield
    finally:
        _restore(outer)

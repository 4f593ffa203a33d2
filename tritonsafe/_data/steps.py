"""How far training has got. A step is one backward pass, since every trainer has those."""

from __future__ import annotations

import os
import threading
from typing import Callable

import torch

#: How many nodes autograd has made on this thread, which shows that a model has been trained.
autograd_node_count: Callable[[], int] = getattr(torch._C._autograd, "_get_sequence_nr", int)

#: The steps whose backward pass has begun, and the last one whose pass has ended.
begun = finished = 0

#: The serial of the last request for a batch, and of the last before a step.
requests = requests_at_step = 0

#: The passes over a loader in which there was a step.
epochs = 0

#: The `autograd_node_count` as that pass ended.
node_count = 0

#: The thread that took the last step.
thread = threading.main_thread().ident


def _forget() -> None:
    global begun, finished, epochs, thread
    begun = finished = epochs = 0
    thread = threading.get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)

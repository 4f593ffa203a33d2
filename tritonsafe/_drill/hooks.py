"""Putting the drill between a job and torch."""

from __future__ import annotations

import atexit
import os
import sys
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from tritonsafe._code.wrapping import Function, wrap
from tritonsafe._data import tracking
from tritonsafe._dispatch import backward
from tritonsafe._drill import scratch
from tritonsafe._drill.loop import Drill
from tritonsafe._drill.weights import Weights
from tritonsafe._reporting import deaths


def _hook_loaders(drill: Drill) -> None:
    def starting_a_pass(stock: Function) -> Function:
        def start_pass(
            iterator: _BaseDataLoaderIter, loader: DataLoader[Any], *args: Any, **options: Any
        ) -> None:
            stock(iterator, loader, *args, **options)
            drill.on_pass(iterator, loader)

        return start_pass

    wrap(_BaseDataLoaderIter, "__init__", starting_a_pass)
    wrap(_BaseDataLoaderIter, "_reset", starting_a_pass)
    wrap(_BaseDataLoaderIter, "__next__", lambda stock: lambda x: drill.on_request(stock, x))


def _hook_optimisers(weights: Weights) -> None:
    def noting_weights(stock: Function) -> Function:
        def add_param_group(optimiser: Optimizer, *args: Any, **options: Any) -> None:
            stock(optimiser, *args, **options)
            weights.add(optimiser)

        return add_param_group

    wrap(Optimizer, "add_param_group", noting_weights)
    module = sys.modules["torch.optim.optimizer"]
    if hasattr(module, "register_optimizer_step_post_hook"):
        module.register_optimizer_step_post_hook(weights.note_optimiser_step)
    else:  # torch 1 does not tell, so no step is waited for
        weights.note_optimiser_step()


def _hook_endings(drill: Drill) -> None:
    pid = os.getpid()

    def on_death(error: BaseException) -> None:
        """A forked child counts only if it reads a loader itself, as a rank does."""
        if isinstance(error, Exception) and (os.getpid() == pid or tracking.all_trackers()):
            drill.on_death(error)

    deaths.watch(on_death)
    atexit.register(drill.on_exit)


def start(folder: str, options: scratch.Options) -> None:
    drill = Drill(folder, options)
    _hook_loaders(drill)
    _hook_optimisers(drill.weights)
    _hook_endings(drill)
    backward.wrap(lambda stock: partial(drill.on_backward, stock), outlasts_deactivate=True)

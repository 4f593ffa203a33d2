"""Putting the drill between a job and torch."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
from typing import Any

import torch
from torch.utils.data import dataloader

from tritonsafe._drill import caught, scratch
from tritonsafe._drill.loop import Drill
from tritonsafe._drill.weights import Weights
from tritonsafe._reporting import deaths


def _hook_loaders(drill: Drill) -> None:
    base: Any = dataloader._BaseDataLoaderIter
    make, reset, take = base.__init__, base._reset, base.__next__

    @functools.wraps(make)
    def made(iterator: Any, loader: Any) -> None:
        make(iterator, loader)
        drill.on_pass(iterator, loader)

    def was_reset(iterator: Any, loader: Any, *args: Any, **options: Any) -> None:
        reset(iterator, loader, *args, **options)
        drill.on_pass(iterator, loader)

    def next_batch(iterator: Any) -> Any:
        return drill.on_request(take, iterator)

    base.__init__, base._reset, base.__next__ = made, was_reset, next_batch


def _hook_backward(drill: Drill) -> None:
    backward = torch.autograd.backward

    @functools.wraps(backward)
    def run_backward(tensors: Any, *args: Any, **options: Any) -> Any:
        return drill.on_backward(backward, tensors, *args, **options)

    torch.autograd.backward = run_backward


def _hook_optimisers(weights: Weights) -> None:
    module = sys.modules["torch.optim.optimizer"]
    add_group = module.Optimizer.add_param_group

    @functools.wraps(add_group)
    def added_group(optimiser: Any, *args: Any, **options: Any) -> None:
        add_group(optimiser, *args, **options)
        weights.add(optimiser)

    module.Optimizer.add_param_group = added_group
    if hasattr(module, "register_optimizer_step_post_hook"):
        module.register_optimizer_step_post_hook(weights.note_optimiser_step)
    else:  # torch 1 does not tell, so no step is waited for
        weights.note_optimiser_step()


def _hook_endings(drill: Drill) -> None:
    pid = os.getpid()

    def on_handled_error(error: Exception) -> None:
        if os.getpid() == pid and threading.current_thread() is threading.main_thread():
            drill.on_death(error)

    deaths.watch(drill.on_death)
    caught.watch_exits(on_handled_error)
    atexit.register(drill.on_exit)


def start(folder: str, options: scratch.Options) -> None:
    drill = Drill(folder, options)
    _hook_loaders(drill)
    _hook_backward(drill)
    _hook_optimisers(drill.weights)
    _hook_endings(drill)

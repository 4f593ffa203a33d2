"""The hooks on torch's pickling of storages, which wait for a loader that has workers.

They are not rows of the plugin, whose code is imported at the first call. That call would be in a
queue's thread, and a child that is forked during an import can deadlock.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch.multiprocessing import reductions
from torch.utils.data import get_worker_info

from tritonsafe._code import changes
from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._transport import receiving, sending, transport
from tritonsafe._transport.storages import Storage


@transport.hook
def install(_: None) -> None:
    hooks: dict[Any, changes.Hook] = {
        reductions.reduce_storage: _reduce,
        reductions.rebuild_storage_fd: _rebuild,
    }
    for function, hook in hooks.items():
        if changes.stock_code(function) is function.__code__:
            changes.replace(function, "torch", functools.partial(functools.partial, hook))


def new_shared(stock: Callable[..., Storage], cls: type, size: int, device: Any) -> Storage:
    make = functools.partial(stock, cls, size, device=device)
    if not (get_worker_info() and size > 0 and torch.device(device).type == "cpu"):
        return make()
    storage = call_outside_graph(sending.new_storage, make, size, None)
    return make() if storage is None else storage


def _reduce(stock: sending.Reducer, storage: Storage) -> Any:
    return call_outside_graph(sending.reduce, stock, storage, None) or stock(storage)


def _rebuild(stock: Callable[..., Storage], cls: type, handle: object, size: int) -> Storage:
    return call_outside_graph(receiving.from_descriptor, handle, stock(cls, handle, size))

"""The receiver's side. Repairs are logged here, since each pass has many new workers."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch.multiprocessing import reductions

from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._reporting import repairs
from tritonsafe._transport import room, storages, transport
from tritonsafe._transport.storages import Storage

#: The attribute of a descriptor's handle that allows a copy. It holds the storage's name and the
#: sender's shortage, if any. A receiver without our hook ignores it.
LABEL = "_tritonsafe_label"

#: The live copies, by the name of their original.
_copies: Any = reductions.SharedCache()


@transport.hook
def from_descriptor(handle: object, storage: Storage) -> Storage:
    """What the program gets for a `storage` that torch has mapped."""
    if not hasattr(handle, LABEL):
        return storage
    name, shortage = getattr(handle, LABEL)
    if room.is_spare(storage._get_shared_fd(), storage.nbytes()):
        report(room.DESCRIPTORS)
        storage = storages.write(storages.private(storage.nbytes()), storage.data_ptr())
    elif not shortage:
        return storage
    return _accept(name, shortage, storage)


def from_bytes(data: bytes, name: bytes | None, shortage: str | None) -> Storage:
    return call_outside_graph(_accept, name, shortage, call_outside_graph(storages.of_bytes, data))


@transport.hook
def _accept(name: bytes | None, shortage: str | None, copy: Storage) -> Storage:
    """Batches may have views of one table. A loop that keeps them gets one copy of it."""
    if shortage:
        report(shortage)
    if name:
        known = _copies.get(name)
        earlier = known and torch.UntypedStorage._new_with_weak_ptr(known.cdata)
        if earlier is not None and storages.are_equal(earlier, copy):
            return earlier
        _copies[name] = reductions.StorageWeakRef(copy)
    return copy


def report(shortage: str) -> None:
    """The place is always torch's own line, so the log has each shortage once."""
    code = reductions.reduce_storage.__code__
    repairs.record_repair(shortage, _detail(shortage), (code.co_filename, code.co_firstlineno))


@functools.lru_cache(maxsize=None)
def _detail(shortage: str) -> str:
    if shortage == room.DESCRIPTORS:
        return (
            f"the limit of {room.descriptor_limit():,} open files is nearly reached, and torch "
            "keeps one for each tensor that a worker shares. Further tensors are copied. "
            "To avoid this, raise `ulimit -n`, or keep clones of the tensors of a batch."
        )
    found = os.statvfs(room.FOLDER)
    return (
        f"{room.FOLDER} holds {found.f_blocks * found.f_frsize / 2**20:,.0f} MiB, and has too "
        "little free for the tensors that workers share. Those that do not fit go through other "
        "memory. To avoid this, enlarge it: with `--shm-size=8g` or `--ipc=host` in Docker, or an "
        "emptyDir with `medium: Memory` in Kubernetes."
    )

"""Which storages are on which GPU, and how much of each GPU they take.

A *place* is a GPU's index, or None for the host. Views share a storage, and so a place.
"""

import dataclasses
from typing import NamedTuple, Optional

import torch
from torch.multiprocessing.reductions import StorageWeakRef

TOTAL_BYTES = 80 * 2**30


class _Entry(NamedTuple):
    #: While it is held, no other storage can get this one's address.
    reference: StorageWeakRef
    place: Optional[int]
    size: int


@dataclasses.dataclass
class Usage:
    """Of one GPU, whose allocator has no cache."""

    #: It includes storages that have died since the last sweep.
    allocated: int = 0
    #: To follow it takes many sweeps, so that is done only once it has been reset.
    peak: Optional[int] = None
    #: As given to `set_per_process_memory_fraction`.
    share: float = 1.0
    #: What other processes have left.
    available: float = TOTAL_BYTES

    @property
    def limit(self):
        return min(self.share * TOTAL_BYTES, self.available)


def _storage(x):
    with torch._C.DisableTorchFunction():
        try:
            return x.untyped_storage()
        except (RuntimeError, NotImplementedError):  # it is sparse, or wraps another tensor
            return None


class Memory:
    def __init__(self, count):
        self._usages = [Usage() for _ in range(count)]
        #: By the storage's address. Those on the host are the pinned ones.
        self._entries = {}
        self._next_sweep = 1024

    def _entry(self, x):
        storage = _storage(x)
        return None if storage is None else self._entries.get(storage._cdata)

    def place_of(self, x):
        entry = self._entry(x)
        return entry and entry.place

    def is_pinned(self, x):
        entry = self._entry(x)
        return entry is not None and entry.place is None

    def pin(self, x):
        storage = _storage(x)
        self._entries[storage._cdata] = _Entry(StorageWeakRef(storage), None, 0)
        return x

    def put(self, x, place):
        """Say that a new tensor is at `place`. It raises CUDA's error if there is no room."""
        storage = None if place is None else _storage(x)
        if storage is not None:
            self.put_storage(storage, place)
        return x

    def put_storage(self, storage, place):
        if storage._cdata in self._entries:
            return
        usage, size = self._usages[place], storage.nbytes()
        watched = usage.limit if usage.peak is None else min(usage.limit, usage.peak)
        if usage.allocated + size > watched or len(self._entries) > self._next_sweep:
            self._sweep()
        if usage.allocated + size > usage.limit:
            raise torch.cuda.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB on GPU {place}."
            )
        self._entries[storage._cdata] = _Entry(StorageWeakRef(storage), place, size)
        usage.allocated += size
        if usage.peak is not None:
            usage.peak = max(usage.peak, usage.allocated)

    def usage(self, place):
        self._sweep()
        return self._usages[place]

    def _sweep(self):
        for address in [key for key, entry in self._entries.items() if entry.reference.expired()]:
            _, place, size = self._entries.pop(address)
            if place is not None:
                self._usages[place].allocated -= size
        self._next_sweep = 2 * len(self._entries) + 1024


def tensors_in(values):
    for x in values:
        if isinstance(x, torch.Tensor):
            yield x
        elif isinstance(x, (tuple, list)):
            yield from tensors_in(x)

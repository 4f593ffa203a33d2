"""The sender's side: a worker with a batch, or the process that spawns it with a data set."""

from __future__ import annotations

import multiprocessing.context
import multiprocessing.queues
import multiprocessing.reduction
import operator
import os
import threading
import weakref
from typing import Any, Callable, Tuple

import torch.multiprocessing
from torch.multiprocessing import reductions
from torch.utils.data import get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tritonsafe._code import callers
from tritonsafe._transport import receiving, room, storages, transport
from tritonsafe._transport.storages import Storage

#: A function that rebuilds a storage, and its arguments.
Reduced = Tuple[Callable[..., Any], Tuple[Any, ...]]
Reducer = Callable[[Storage], Reduced]


class _Ticket(reductions.StorageWeakRef):
    """Marks a worker's storage that is shared only to be sent, so that a copy will do."""

    def __init__(self, storage: Storage, is_memfd: bool = False) -> None:
        super().__init__(storage)  # type: ignore[no-untyped-call]
        self.name, self.is_memfd = os.urandom(12), is_memfd


class _Parcel:
    """A storage in one message. pickle keeps this alive until the end, and writes it only once."""

    def __init__(self, reduced: Reduced, again: Callable[[], Reduced]) -> None:
        self._unused, self._again = [reduced], again

    def __reduce__(self) -> Reduced:
        """A descriptor can be fetched only once, so a pickle within the message needs its own."""
        return self._unused.pop() if self._unused else self._again()


#: Both go by the address of a storage's C++ object, which all its views have in common.
_tickets: Any = reductions.SharedCache()
_parcels: weakref.WeakValueDictionary[tuple[int, int], _Parcel] = weakref.WeakValueDictionary()


def _uses_descriptors() -> bool:
    return bool(torch.multiprocessing.get_sharing_strategy() == "file_descriptor")


def _lacks_descriptor(size: int) -> bool:
    return _uses_descriptors() and not room.has_descriptor(size)


def _memfd_if_worthwhile(size: int) -> Storage | None:
    return storages.in_memfd(size) if size >= room.LARGE and room.has_descriptor(size) else None


@transport.hook
def new_storage(stock: Callable[[], Storage], size: int, _: None) -> Storage:
    """For a `collate_fn` to fill. One that is left private finds its way when it is sent."""
    if _lacks_descriptor(size):
        return storages.private(size)
    if (storage := room.allocate(size, stock, storages.clear)) is not None:
        _tickets[storage._cdata] = _Ticket(storage)
    elif (storage := _memfd_if_worthwhile(size)) is not None:
        _tickets[storage._cdata] = _Ticket(storage, is_memfd=True)
    return storages.private(size) if storage is None else storage


@transport.hook
def reduce(stock: Reducer, storage: Storage, _: None) -> Reduced | None:
    """How to pickle it, or None if that is no business of a loader's."""
    if storage.device.type != "cpu" or not storage.nbytes():
        return None
    key = threading.get_ident(), storage._cdata
    if (parcel := _parcels.get(key)) is None:
        if _is_sending_batches():
            reduced = _reduce_in_batch(stock, storage)
        elif (iterator := _spawning_iterator()) is not None:
            reduced = _reduce_in_data_set(stock, storage, iterator)
        else:
            return None
        parcel = _parcels[key] = _Parcel(reduced, lambda: stock(storage))
    return operator.getitem, ([parcel], 0)


def _is_sending_batches() -> bool:
    """A queue pickles in a thread of its own. Those among a worker's arguments are the loader's."""
    arguments = getattr(multiprocessing.current_process(), "_args", ()) if get_worker_info() else ()
    queues = (x for x in arguments if type(x) is multiprocessing.queues.Queue)
    return any(vars(x).get("_thread") is threading.current_thread() for x in queues)


def _spawning_iterator() -> _BaseDataLoaderIter | None:
    if multiprocessing.context.get_spawning_popen() is None:
        return None
    found = (x for x, _ in callers.variables("self", "loader"))
    return next((x for x in found if isinstance(x, _BaseDataLoaderIter)), None)


def _reduce_in_batch(stock: Reducer, storage: Storage) -> Reduced:
    size, ticket = storage.nbytes(), _tickets.get(storage._cdata)
    if ticket is None:
        if storage.is_shared():  # by the program
            return stock(storage)
        ticket = _tickets[storage._cdata] = _Ticket(storage)
    if _lacks_descriptor(size):
        return _by_value(storage, ticket.name, room.DESCRIPTORS)
    if ticket.is_memfd:
        return _labelled(_by_descriptor(storage), ticket.name, room.MEMORY)
    reduced = stock(storage) if storage.is_shared() else room.allocate(size, lambda: stock(storage))
    if reduced:
        return _labelled(reduced, ticket.name, None)
    if (copy := _memfd_if_worthwhile(size)) is None:
        return _by_value(storage, ticket.name, room.MEMORY)
    storages.write(copy, storage.data_ptr())
    return _labelled(_by_descriptor(copy), ticket.name, room.MEMORY)


def _reduce_in_data_set(stock: Reducer, storage: Storage, iterator: object) -> Reduced:
    """Workers get a copy of what cannot be shared, as forked ones would."""
    size = storage.nbytes()
    if storage.is_shared():
        return stock(storage)
    if _lacks_descriptor(size):
        receiving.report(room.DESCRIPTORS)
        return _by_value(storage, None, None)
    if reduced := room.allocate(size, lambda: stock(storage)):
        return reduced
    receiving.report(room.MEMORY)
    # One copy serves every worker. The original is kept too, so that no other takes its address.
    copies = vars(iterator).setdefault("_tritonsafe_copies", {})
    if storage._cdata not in copies:
        if (copy := _memfd_if_worthwhile(size)) is None:
            return _by_value(storage, None, None)
        copies[storage._cdata] = storages.write(copy, storage.data_ptr()), storage
    return _by_descriptor(copies[storage._cdata][0])


def _by_value(storage: Storage, name: bytes | None, shortage: str | None) -> Reduced:
    return receiving.from_bytes, (storages.to_bytes(storage), name, shortage)


def _by_descriptor(storage: Storage) -> Reduced:
    """As torch does, but under either sharing strategy: a memfd has no file name."""
    handle = multiprocessing.reduction.DupFd(storage._get_shared_fd())
    return reductions.rebuild_storage_fd, (type(storage), handle, storage.nbytes())


def _labelled(reduced: Reduced, name: bytes, shortage: str | None) -> Reduced:
    rebuild, arguments = reduced
    if rebuild is reductions.rebuild_storage_fd:
        setattr(arguments[1], receiving.LABEL, (name, shortage))
    return reduced

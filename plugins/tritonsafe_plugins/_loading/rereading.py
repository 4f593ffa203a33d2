"""Finding the names and counts of a few samples, from their indices.

An ordinary step keeps only indices. A data set that has no labels to ask is read again, in a forked
process that may crash, hang or run out of memory with no harm to this one. That follows any wrapper
to the file that it reads. Each sample is read twice, and a name counts only if it shows both times,
so a data set that picks images at random has none.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import random
import signal
import stat
import sys
import time
from types import FrameType
from typing import Any, Callable, Iterator, NoReturn, Sequence

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from tritonsafe import _settings
from tritonsafe._dispatch import host_memory
from tritonsafe._errors import summary
from tritonsafe_kernels.errors import ignoring, reraise_interruption
from tritonsafe_plugins._loading import labels
from tritonsafe_plugins._loading.samples import Sample, describe, file_name, name_in, plain

_SECONDS = 10

CRASHED = "it ended the process that read it"


def look_up(data_set: Any, keys: Sequence[Any]) -> list[Sample]:
    keys = list(map(plain, keys))
    with ignoring(Exception):  # a fork's own labels
        if read := labels.reader(data_set):
            return [read(key)._replace(key=key) for key in keys]
    found, done = [Sample(key) for key in keys], 0
    deadline = time.monotonic() + _SECONDS
    with ignoring(OSError, RuntimeError):  # no process can be started
        while sys.platform == "linux" and done < len(keys) and time.monotonic() < deadline:
            done = _read_in_child(data_set, found, done, deadline) + 1
    return found


def _read_in_child(data_set: Any, found: list[Sample], first: int, deadline: float) -> int:
    """Fills in `found` from place `first`. Returns the place at which the child stopped."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if not (pid := os.fork()):
        _be_the_child(data_set, [x.key for x in found], first, sender)
    sender.close()
    place = first
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            place, sample = receiver.recv()
            found[place] = sample
    except EOFError:
        pass
    finally:
        receiver.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if time.monotonic() >= deadline and found[place].error == CRASHED:
        found[place] = found[place]._replace(error=f"it was still loading after {_SECONDS} s")
    return place


def _be_the_child(data_set: Any, keys: list[Any], first: int, sender: Any) -> NoReturn:
    try:
        _keep_apart(sender.fileno())
        for place in range(first, len(keys)):
            _Reading(data_set, keys[place], lambda x, place=place: sender.send((place, x))).run()  # type: ignore[misc]
    finally:
        os._exit(0)


def _keep_apart(pipe: int) -> None:
    """It must not print, use the job's sockets, move its files' offsets or take all the memory."""
    import resource

    null = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/proc/self/fd"))) - {pipe, null}:
        with ignoring(OSError):
            mode = os.fstat(number).st_mode
            if number <= 2 or stat.S_ISSOCK(mode):
                os.dup2(null, number)
            elif stat.S_ISREG(mode):
                own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number)
                os.close(own)
    logging.disable()
    _settings.current = _settings.current._replace(report=None)
    torch.set_num_threads(1)  # as in a worker: the parent's threads are not here
    with open("/proc/self/statm") as file, ignoring(OverflowError, ValueError):
        used = int(file.read().split()[0]) * resource.getpagesize()
        room = min(host_memory.free_bytes() / 2, host_memory.free_address_space())
        resource.setrlimit(resource.RLIMIT_AS, (int(used + room),) * 2)


class _Shown(list):  # type: ignore[type-arg]
    """A data set's list of files. An entry that goes straight to native code would not be seen."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key)


def _lists_of_files(data_set: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(getattr(data_set, "__dict__", {}).items()):
        if type(value) in (list, tuple, _Shown) and value and file_name(next(iter(value))):
            yield name, value


def _listed(data_set: Any, key: Any) -> str | None:
    """The entry in a list of files that loading never reads, unless the order may be another."""
    method = getattr(type(data_set), "__getitem__", None)
    if method is Subset.__getitem__:
        return _listed(data_set.dataset, plain(data_set.indices[key]))
    if method is ConcatDataset.__getitem__:
        start, part = next(
            (end - len(part), part)
            for end, part in zip(data_set.cumulative_sizes, data_set.datasets)
            if key < end
        )
        return _listed(part, key - start)
    for value in map(plain, vars(data_set).values()):
        is_numbers = isinstance(value, (list, range)) and len(value) > 1 and type(value[0]) is int
        if is_numbers and len(set(value)) == len(value):
            return None
    lists = (files for _, files in _lists_of_files(data_set) if len(files) == len(data_set))
    return next((str(files[key]) for files in lists), None)


class _Reading:
    def __init__(self, data_set: Any, key: Any, send: Callable[[Sample], None]) -> None:
        self.data_set, self.key, self.send = data_set, key, send
        #: The files that the code has handled, in order.
        self.seen: list[str] = []

    def run(self) -> None:
        first = self._once(seed=0)
        seen = self.seen
        second = self._once(seed=1)
        both = [name for name in seen if name in self.seen]
        name = first.name if first.name == second.name else None
        if both and not file_name(name):
            name = max((x for x in both if x.endswith(both[0])), key=len)
        elif not (name or seen or first.name):
            with ignoring(Exception):
                name = _listed(self.data_set, self.key)
        if first.name != second.name or (seen and not both):  # the index does not say which image
            self.send(Sample(self.key, name))
        else:
            self.send(first._replace(name=name, error=first.error or second.error))

    def _once(self, seed: int) -> Sample:
        for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            reseed(seed)
        self.seen = []
        self.send(Sample(self.key, error=CRASHED))
        sys.setprofile(self._watch)
        try:
            sample = self.data_set[self.key]
        except Exception as error:
            reraise_interruption(error)
            return Sample(self.key, error=summary(error))
        finally:
            sys.setprofile(None)
        return describe(sample, self.key)

    def _watch(self, frame: FrameType, event: str, result: Any) -> None:
        values, function = frame.f_locals, frame.f_code.co_name
        if event == "call" and function == "__getitem__":
            for name, files in _lists_of_files(owner := values.get("self")):
                vars(owner)[name] = files if type(files) is _Shown else _Shown(files)
        if event in ("call", "return") or (event == "c_call" and function == "__getitem__"):
            for found in filter(None, map(name_in, (*values.values(), result))):
                if found not in self.seen:
                    self.seen.append(found)
                    self.send(Sample(self.key, self.seen[0], error=CRASHED))

"""Bringing small tensors to the host without waiting for a GPU."""

from __future__ import annotations

import collections
import itertools
from time import sleep
from typing import Any, Callable, List, NamedTuple, Sequence

import torch
from torch import Tensor

#: So many readings are sent to the host in one copy.
_AT_ONCE = 8

#: In milliseconds.
_LONGEST_WAIT = 3000

Reader = Callable[[List[float]], None]


class _Copy(NamedTuple):
    #: Pinned, and not to be read until `done` has happened.
    values: Tensor
    done: Any
    readers: list[tuple[int, Reader]]


class Readings:
    """Gives tensors' values to their readers, in order: at once on a CPU, and later on a GPU."""

    def __init__(self) -> None:
        self._unsent: list[tuple[Tensor, Reader]] = []
        self._copies: collections.deque[_Copy] = collections.deque()

    def add(self, parts: Sequence[Tensor], reader: Reader) -> None:
        """`parts` are on one device, and have one axis each. The reader gets them joined."""
        if not parts[0].is_cuda:
            if self._unsent or self._copies:
                self.wait()
            reader([value for part in parts for value in part.tolist()])
            return
        values = torch.cat(parts)  # type: ignore[arg-type]  # a copy, since the program reuses them
        if self._unsent and self._unsent[0][0].get_device() != values.get_device():
            self.send()
        self._unsent.append((values, reader))
        if len(self._unsent) >= _AT_ONCE:
            self.send()
        self._deliver_ready()

    def send(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent:
            joined = torch.cat([values for values, _ in unsent])
            with torch.cuda.device(joined.device):
                on_host, done = joined.to("cpu", non_blocking=True), torch.cuda.Event()
                done.record()
            self._copies.append(_Copy(on_host, done, [(len(x), reader) for x, reader in unsent]))

    def poll(self) -> bool:
        """Whether all has been read by now."""
        self.send()
        self._deliver_ready()
        return not self._copies

    def wait(self) -> None:
        """A GPU that hangs must not keep the process from ending, so this gives up in the end."""
        for _ in range(_LONGEST_WAIT):
            if self.poll():
                return
            sleep(0.001)

    def _deliver_ready(self) -> None:
        while self._copies and self._copies[0].done.query():
            copy = self._copies.popleft()
            values = iter(copy.values.tolist())
            for count, reader in copy.readers:
                reader(list(itertools.islice(values, count)))

"""Passing small values between ranks. A collective would hang unless every rank took part."""

from __future__ import annotations

import json
import os
import time
from typing import Any, Callable

import torch.distributed as dist

from tritonsafe_kernels.errors import ignoring

#: How long a rank waits for another's entry. One of them may not have tritonsafe.
_TIMEOUT_SECONDS = 120

_BLANK = "null"


def store_of(group: dist.ProcessGroup) -> Any:
    """The group's store. None under MPI, and for a group that torch did not make, or destroyed."""
    return dist.distributed_c10d._pg_map.get(group, (None, None))[1]


class RankStore:
    """One JSON value for each rank and topic, in the store of their process group.

    The nth instance that a rank makes with one `name` shares its topics with each other rank's nth.
    """

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._store: Any = store_of(group)
        # The store of an elastic job outlives its processes.
        prefix = f"tritonsafe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        self._prefix = f"{prefix}/{self._store.add(f'{prefix}/instances/{self.rank}', 1)}"

    def post(self, topic: str, value: object) -> None:
        with ignoring(RuntimeError):  # as in `read`
            self._store.set(f"{self._prefix}/{topic}/{self.rank}", json.dumps(value))

    def read(self, topic: str, rank: int) -> Any:
        """That rank's entry, or None if it has none. The store's `get` would wait for one."""
        with ignoring(RuntimeError):  # the rank that held the store has ended
            key = f"{self._prefix}/{topic}/{rank}"
            return json.loads(self._store.compare_set(key, "", _BLANK))
        return None

    def gather(self, topic: str, is_ready: Callable[[Any], bool] = bool) -> list[Any] | None:
        """Every rank's entry, once it `is_ready`, or None if one does not come in time."""
        deadline, found = time.monotonic() + _TIMEOUT_SECONDS, []
        for rank in range(self.size):
            while (value := self.read(topic, rank)) is None or not is_ready(value):
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.002)
            found.append(value)
        return found

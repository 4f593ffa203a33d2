"""How ranks tell each other things with no collective, which would hang those that have no part."""

from __future__ import annotations

import json
import os
import time
from typing import Any, Callable

import torch.distributed as dist

from tritonsafe_kernels.errors import ignoring

#: How long a rank waits for the others' word. One of them may not have tritonsafe.
PATIENCE = 120

_BLANK = "null"


def store_of(group: Any) -> Any:
    """None under MPI, and for a group that torch did not make or has destroyed."""
    return dist.distributed_c10d._pg_map.get(group, (None, None))[1]


class Board:
    """Each rank has its own entry for each subject, in the store of their process group.

    A rank's boards of one name are numbered, and each meets the other ranks' of the same number.
    """

    def __init__(self, group: Any, name: str) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._store: Any = store_of(group)
        # The store of an elastic job outlives its processes.
        prefix = f"tritonsafe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        self._prefix = f"{prefix}/{self._store.add(f'{prefix}/boards/{self.rank}', 1)}"

    def post(self, subject: str, value: Any) -> None:
        with ignoring(RuntimeError):  # as in `read`
            self._store.set(f"{self._prefix}/{subject}/{self.rank}", json.dumps(value))

    def read(self, subject: str, rank: int) -> Any:
        """None if there is no entry. `get` would wait for one."""
        with ignoring(RuntimeError):  # the rank that held the store has ended
            key = f"{self._prefix}/{subject}/{rank}"
            return json.loads(self._store.compare_set(key, "", _BLANK))
        return None

    def gather(self, subject: str, is_due: Callable[[Any], bool] = bool) -> list[Any] | None:
        """Every rank's entry, once that `is_due`, or None if one does not come in time."""
        deadline, found = time.monotonic() + PATIENCE, []
        for rank in range(self.size):
            while (value := self.read(subject, rank)) is None or not is_due(value):
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.002)
            found.append(value)
        return found

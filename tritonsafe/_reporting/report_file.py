"""A file that a process keeps in the `TRITONSAFE_REPORT` folder."""

from __future__ import annotations

import json
import os
from typing import Any, Sequence

from tritonsafe import _settings
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import ignoring, reraise_interruption

VERSION = 1


class Report:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        # Process numbers repeat between machines and runs. `random` would disturb the user's seed.
        self._suffix = f"{os.getpid()}-{os.urandom(4).hex()}.jsonl"
        self._name: str | None = None

    def write(self, lines: Sequence[dict[str, Any]]) -> None:
        """Replace the file in one step, so that a killed process leaves it whole."""
        folder, rank = _settings.current.report, log.rank()
        if folder is None or not lines:
            return
        if self._name is None:
            self._name = f"{self._subject}-{'' if rank is None else f'rank{rank}-'}{self._suffix}"
        path = os.path.join(folder, self._name)
        common = {"version": VERSION, "rank": rank, "pid": os.getpid()}
        try:
            os.makedirs(folder, exist_ok=True)
            with open(f"{path}.tmp", "w", encoding="utf-8") as file:
                file.writelines(json.dumps({**common, **line}) + "\n" for line in lines)
            os.replace(f"{path}.tmp", path)
        except OSError as error:
            reraise_interruption(error)
            with ignoring(OSError):
                os.remove(f"{path}.tmp")
            log.warn_once("report", f"cannot write to TRITONSAFE_REPORT, carrying on: {error}")

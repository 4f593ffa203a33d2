"""What starts in each Python process of a drilled job."""

from __future__ import annotations

import _thread
import fcntl
import json
import os
from typing import Any

from tritonsafe import _boot
from tritonsafe_drill import file_functions, frameworks, overlay

#: In the scratch folder. The command holds a lock on the first, and each process on the second.
COMMAND, MEMBERS = "command.lock", "members.lock"

_scratch = ""


def start(scratch: str) -> None:
    global _scratch
    _scratch = scratch
    fcntl.flock(os.open(os.path.join(scratch, MEMBERS), os.O_RDONLY), fcntl.LOCK_SH)
    _thread.start_new_thread(_end_with, (os.open(os.path.join(scratch, COMMAND), os.O_RDONLY),))
    overlay.start(scratch)
    file_functions.start()
    frameworks.start()
    _boot.watch("torch", lambda _: _boot.when_loaded(_boot.OUR_PACKAGES, _on_torch))


def _end_with(command: int) -> None:
    """A launcher may put its ranks where no signal of ours reaches, and we may be killed too."""
    fcntl.flock(command, fcntl.LOCK_SH)
    os._exit(1)


def _on_torch() -> None:
    __import__("tritonsafe_drill.steering", fromlist=["start"]).start(_save)


def option(name: str) -> Any:
    with open(os.path.join(_scratch, "options.json"), encoding="utf-8") as file:
        return json.load(file)[name]


def _save(state: dict[str, Any]) -> None:
    """In one step, since the command reads it at any time, and the process may be killed."""
    path = os.path.join(_scratch, f"process-{os.getpid()}")
    with open(path, "w", encoding="utf-8") as file:
        json.dump(state, file)
    os.replace(path, f"{path}.json")

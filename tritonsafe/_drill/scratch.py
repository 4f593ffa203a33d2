"""The folder through which the command and its job talk. Each run of the job has a new one."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, NamedTuple

#: The command holds a lock on this file for as long as the job may run.
LOCK = "command.lock"


class Options(NamedTuple):
    #: How long to read a data set whose labels are not known.
    seconds: float
    #: Whether there is no sandbox, and no overlay.
    real_writes: bool
    #: The loaders of this drill's earlier runs, as their processes saved them.
    earlier: list[dict[str, Any]]


def save_options(folder: str, options: Options) -> None:
    with open(os.path.join(folder, "options.json"), "w", encoding="utf-8") as file:
        json.dump(options, file)


def load_options(folder: str) -> Options:
    with open(os.path.join(folder, "options.json"), encoding="utf-8") as file:
        return Options(*json.load(file))


def save_state(folder: str, state: dict[str, Any]) -> None:
    """Save it atomically, since the command reads it at any time, and we may be killed."""
    path = os.path.join(folder, f"process-{os.getpid()}")
    with open(path, "w", encoding="utf-8") as file:
        json.dump(state, file)
    os.replace(path, f"{path}.json")


def load_states(folder: str) -> dict[int, dict[str, Any]]:
    """The state of each process which has saved one, by pid."""
    states = {}
    for name in sorted(os.listdir(folder)):
        if name.startswith("process-") and name.endswith(".json"):
            with open(os.path.join(folder, name), encoding="utf-8") as file:
                states[int(name[len("process-") : -len(".json")])] = json.load(file)
    return states


def remove(folder: str) -> None:
    """`TemporaryDirectory` may follow a link to a real file when it unlocks a read-only folder."""
    import shutil

    for parent, inner, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in inner):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)

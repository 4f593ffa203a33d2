"""What starts in each Python process of a drilled job."""

from __future__ import annotations

import _thread
import fcntl
import functools
import os

from tritonsafe import _boot
from tritonsafe._drill import file_functions, frameworks, overlay, scratch


def start(folder: str) -> None:
    options = scratch.load_options(folder)
    _thread.start_new_thread(_end_with, (os.open(os.path.join(folder, scratch.LOCK), os.O_RDONLY),))
    if not options.real_writes:
        overlay.start(folder)
        file_functions.start()
    frameworks.start(folder, options.real_writes)
    hook_torch = functools.partial(_hook_torch, folder, options)
    _boot.watch("torch", lambda _: _boot.when_loaded(_boot.OUR_PACKAGES, hook_torch))


def _end_with(lock: int) -> None:
    """Exit once the command lets go of its lock. It may be killed before it can kill us."""
    fcntl.flock(lock, fcntl.LOCK_SH)
    os._exit(1)


def _hook_torch(folder: str, options: scratch.Options) -> None:
    from tritonsafe._drill import hooks  # it imports torch

    hooks.start(folder, options)

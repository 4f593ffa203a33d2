"""Messages to the user.

They go through the `tritonsafe` logger and not `warnings`, so that `-W error` cannot turn one into
a crash. The logger has its own handler, because frameworks replace the root logger's.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from typing import Iterator

from tritonsafe import _boot, _settings

_logger = logging.getLogger("tritonsafe")
_already_warned: set[object] = set()
_rank: int | None = None


class _CurrentStderr:
    """Frameworks also replace `sys.stderr`."""

    def write(self, text: str) -> None:
        _boot.write_to_stderr(text)


if not _logger.handlers:
    _logger.addHandler(logging.StreamHandler(_CurrentStderr()))
    _logger.propagate = False
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.WARNING)


def rank() -> int | None:
    """This process's rank in distributed training, remembered after the group is destroyed."""
    global _rank
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and getattr(distributed, "is_initialized", bool)():
        _rank = distributed.get_rank()
    for known in (_rank, _settings.current.rank):
        if known is not None:
            return known
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else None


def warn(message: str) -> None:
    _logger.disabled = False  # logging.config switches off every logger that it is not told about
    number = rank()
    with contextlib.suppress(OSError, ValueError):  # another's handler, on a closed stream
        _logger.warning("tritonsafe%s: %s", "" if number is None else f" [rank {number}]", message)


def warn_once(key: object, message: str) -> None:
    if key not in _already_warned:
        _already_warned.add(key)
        warn(message)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For commands that report the same facts in their own way."""
    level = _logger.level
    _logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _logger.setLevel(level)

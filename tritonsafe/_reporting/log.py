"""Messages to the user.

They go through the `tritonsafe` logger and not `warnings`, so that `-W error` cannot turn one into
a crash. The logger has its own handler, because frameworks replace the root logger's.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from typing import Callable, Iterable, Iterator

from tritonsafe import _boot, _settings

_logger = logging.getLogger("tritonsafe")
_already_warned: dict[object, object] = {}
_rank: int | None = None

#: Each plugin's `Plugin.log` and `Plugin.images`.
framework_logs: list[Callable[[logging.LogRecord], bool]] = []
image_finders: list[Callable[[float], Iterable[tuple[str, int]]]] = []


class _CurrentStderr:
    """Frameworks also replace `sys.stderr`."""

    def write(self, text: str) -> None:
        _boot.write_to_stderr(text)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """To each framework's log, and to stderr unless one of them has shown it on the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        is_shown = False
        for write in framework_logs:
            try:
                is_shown |= bool(write(record))
            except Exception as error:  # the message must still get out
                _boot.reraise_interruption(error)
        if not is_shown:
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        _boot.reraise_interruption(sys.exc_info()[1] or Exception())
        super().handleError(record)


if not _logger.handlers:
    _logger.addHandler(_Handler(_CurrentStderr()))
    _logger.propagate = False
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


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


def remember_rank(number: int | None) -> None:
    global _rank
    _rank = number


def _write(level: int, message: str) -> None:
    _logger.disabled = False  # logging.config switches off every logger that it is not told about
    number = rank()
    where = "" if number is None else f" [rank {number}]"
    try:
        _logger.log(level, "tritonsafe%s: %s", where, message, extra={"tritonsafe_rank": number})
    except (OSError, ValueError) as error:  # another's handler, on a closed stream
        _boot.reraise_interruption(error)


def inform(message: str) -> None:
    _write(logging.INFO, message)


def may_inform() -> bool:
    """Whether this process gives the lines that say what is protected, and what that gained."""
    import multiprocessing  # the guard loads this module at start-up

    settings, process = _settings.current, multiprocessing.current_process()
    is_worker = process.daemon or getattr(process, "_inheriting", False)  # or is about to be
    return not (settings.quiet or settings.on_repair == "silent" or is_worker or rank())


def warn(message: str) -> None:
    _write(logging.WARNING, message)


def is_new(key: object) -> bool:
    """True the first time that it is given `key`."""
    mark = object()
    return _already_warned.setdefault(key, mark) is mark  # in one step, since threads may race


def warn_once(key: object, message: str) -> None:
    if is_new(key):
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

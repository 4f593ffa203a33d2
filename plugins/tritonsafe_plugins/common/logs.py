"""Writing to a framework's own log, for `Plugin.log`."""

from __future__ import annotations

import logging
import sys
from typing import Any, Iterable


def handlers(name: str) -> list[logging.Handler]:
    """`getLogger` would create the logger."""
    return list(getattr(logging.root.manager.loggerDict.get(name), "handlers", ()))


def write(handler: logging.Handler, record: logging.LogRecord) -> None:
    """Each gets a copy, since formatters change it, in characters that its stream can take."""
    encoding = getattr(getattr(handler, "stream", None), "encoding", None) or "utf-8"
    text = record.getMessage().encode(encoding, "backslashreplace").decode(encoding)
    handler.handle(logging.makeLogRecord({**vars(record), "msg": text, "args": None}))


def is_terminal(handler: logging.Handler) -> bool:
    """Whether it writes to a standard stream, wherever that has been sent."""
    standard = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return is_open(handler) and any(vars(handler).get("stream") is x for x in standard)


def is_open(handler: Any) -> bool:
    stream = vars(handler).get("stream")
    return stream is not None and not getattr(stream, "closed", False)


def write_to_files(among: Iterable[logging.Handler], record: logging.LogRecord) -> None:
    for handler in among:
        if is_open(handler) and not is_terminal(handler) and record.levelno >= handler.level:
            write(handler, record)

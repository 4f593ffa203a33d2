"""What is said of a reduction that is left unfinished."""

from __future__ import annotations

import threading

from tritonsafe._reporting import closing, log

#: It is given after this many seconds, in case the job hangs.
_PATIENCE = 20


class Note:
    """Most such reductions are finished by the next backward pass, so it waits."""

    def __init__(self) -> None:
        self.text: str | None = None
        self._timer: threading.Timer | None = None

    def keep(self, text: str) -> None:
        self.text, self._timer = text, threading.Timer(_PATIENCE, self.give)
        closing.at_exit(self.give)
        self._timer.daemon = True
        self._timer.start()

    def hold(self) -> None:
        """A backward pass has begun."""
        if self._timer:
            self._timer.cancel()

    def give(self) -> None:
        if text := self.text:
            log.warn_once(text, text)

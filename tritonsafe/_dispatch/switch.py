"""The fallback for hooks that torch calls directly, with no patch's ladder around them."""

from __future__ import annotations

import functools
from typing import Any, Callable

from tritonsafe._errors import RequestedError, has_note, summary
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import reraise_interruption


class Switch:
    """An error in any of one feature's hooks switches them all off, and the program goes on."""

    def __init__(self, feature: str) -> None:
        self.feature, self.is_on = feature, True

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator. The result is the last argument, unless `function` returns another value."""

        @functools.wraps(function)
        def guarded(*args: Any) -> Any:
            try:
                result = function(*args) if self.is_on else None
            except Exception as error:
                reraise_interruption(error)
                if isinstance(error, RequestedError) or has_note(error):  # it is for the caller
                    raise
                self.is_on, result = False, None
                log.warn(f"{self.feature} is off, because it raised {summary(error)}")
            return args[-1] if result is None else result

        return guarded

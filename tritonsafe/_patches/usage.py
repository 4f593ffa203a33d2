"""What has become of each patch, and which one is running."""

from __future__ import annotations

import threading
from typing import Any, Callable, TypeVar

from tritonsafe import _settings
from tritonsafe._dispatch.modes import called_by_framework, how_to_run, is_capturing
from tritonsafe._reporting import log

P = TypeVar("P", bound="PatchCall")

#: In the place of a result, from code that gave none.
FAILED: Any = object()


class Usage:
    """What has become of one patch since it was applied."""

    def __init__(
        self, name: str, patch: object = None, on_first_call: Callable[[], None] | None = None
    ) -> None:
        self.name, self.on_first_call = name, on_first_call
        self.under_compile = getattr(patch, "under_compile", "stock")
        self.has_tiers = getattr(patch, "substitute", None) is not None
        self.calls = 0
        #: Why the patch has switched itself off.
        self.fault: str | None = None
        #: Why it last left a call to the stock code.
        self.mismatch: str | None = None
        #: "fast" or "rescue", once its runner has looked at the installed code.
        self.tier: str | None = None

    def how_to_run(self) -> str:
        """Whether a call is "eager", is "traced" by `torch.compile`, or is left to "stock"."""
        if self.under_compile == "stock":
            return "stock" if is_capturing() else "eager"
        # A graph can hold only the fast tier, so a patch that is left with rescues breaks it.
        only_rescues = self.has_tiers and _settings.current.fast == "never"
        return how_to_run(self.name, self.under_compile == "trace" and not only_rescues)

    def begin(self) -> None:
        first, self.on_first_call = self.on_first_call, None
        if first:
            first()

    def left_to_stock(self, reason: object) -> None:
        self.mismatch = f"some calls ran the stock code: {reason}"

    def switch_off(self, reason: str) -> None:
        self.fault = f"the stock code runs, because {reason}"
        log.warn_once((self, "off"), f"{self.name}: {self.fault}")


class StockCall:
    """A call of the stock function that a replacement has made."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments
        self.result: Any = FAILED
        #: The `write_counts` of the result, as it was returned.
        self.writes: list[int] = []


class _Current(threading.local):
    call: PatchCall | None = None


_current = _Current()


class PatchCall:
    """A context for one call of a patch."""

    def __init__(self, usage: Usage) -> None:
        self.usage = usage
        #: Whether the result is the stock code's alone.
        self.was_left_to_stock = False
        #: The first and the last.
        self.stock_calls: list[StockCall] = []
        #: The `id` of the stock code's last error. Holding the error would keep its tensors alive.
        self.stock_error: int | None = None

    def __enter__(self: P) -> P:
        if self.usage.on_first_call:
            self.usage.begin()
        self._outer, _current.call = _current.call, self
        called_by_framework.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool | None:
        called_by_framework.__exit__()
        _current.call = self._outer
        return None


def current_call(name: str = "") -> PatchCall:
    """The innermost on this thread. Outside any patch, one called `name` that nothing reads."""
    return _current.call or PatchCall(Usage(name))

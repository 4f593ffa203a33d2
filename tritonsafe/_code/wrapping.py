"""Stepping into a function of another library that compiles the user's code."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable

from tritonsafe import _boot


class Wrapping:
    """Between `start` and `stop`, a call of `"module:qualname"` becomes `handler(stock, *args)`.

    The module need not be imported yet. The wrapper stays after `stop`, and only passes calls on,
    since another library may have wrapped it in turn.
    """

    def __init__(self, target: str, handler: Callable[..., Any]) -> None:
        self._module, _, self._qualname = target.partition(":")
        self._handler, self._is_on = handler, False

    def start(self) -> None:
        if not self._is_on:
            self._is_on = True
            _boot.watch(self._module, self._install)

    def stop(self) -> None:
        self._is_on = False
        _boot.unwatch(self._module, self._install)

    def _install(self, module: ModuleType) -> None:
        *path, name = self._qualname.split(".")
        owner = functools.reduce(getattr, path, module)
        stock = getattr(owner, name)
        if getattr(stock, "wrapping", None) is self:
            return

        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True  # from pytest's reports
            return self._handler(stock, *args, **kwargs) if self._is_on else stock(*args, **kwargs)

        wrapper.wrapping = self  # type: ignore[attr-defined]
        setattr(owner, name, wrapper)

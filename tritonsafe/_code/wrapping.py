"""Wrapping an attribute of another library. It loads at start-up, so it does not import torch.

This is for native functions, and for hooks that outlast `deactivate`. Aliases made earlier keep the
stock function. `changes` swaps a function's code instead, so aliases follow and it can be undone.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable

from tritonsafe import _boot

Function = Callable[..., Any]


def wrap(owner: object, name: str, decorator: Callable[[Function], Function]) -> None:
    """Replace the attribute `name` of a module or class by `decorator(stock)`.

    The result takes the stock function's name, so pickle finds it. This adds no frame of its own.
    """
    stock = getattr(owner, name)
    wrapper = functools.update_wrapper(decorator(stock), stock, updated=())
    setattr(owner, name, wrapper)


class WrapOnImport:
    """Between `start` and `stop`, a call of `"module:qualname"` becomes `handler(stock, *args)`.

    It is wrapped as soon as its module has run, so modules that import it by name get the wrapper.
    That stays after `stop`, and only passes calls on, since another library may have wrapped it in
    turn. With `missing_ok`, a release that has no such function is left alone.
    """

    def __init__(self, target: str, handler: Function, missing_ok: bool = False) -> None:
        self._module, _, self._qualname = target.partition(":")
        self._handler, self._missing_ok = handler, missing_ok
        self._is_on = False

    def start(self) -> None:
        if not self._is_on:
            self._is_on = True
            _boot.watch(self._module, self._install)

    def stop(self) -> None:
        self._is_on = False
        _boot.unwatch(self._module, self._install)

    def _install(self, module: ModuleType) -> None:
        *path, name = self._qualname.split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            stock = getattr(owner, name)
        except AttributeError:
            if self._missing_ok:
                return
            raise
        if getattr(stock, "wrapped_by", None) is not self:
            wrap(owner, name, self._decorate)

    def _decorate(self, stock: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True  # from pytest's reports
            return self._handler(stock, *args, **kwargs) if self._is_on else stock(*args, **kwargs)

        wrapper.wrapped_by = self  # type: ignore[attr-defined]
        return wrapper

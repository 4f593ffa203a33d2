"""pytest compiles test files itself, ahead of every other import hook, to rewrite their asserts."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from tritonsafe import _boot
from tritonsafe._code import source
from tritonsafe._errors import Mismatch
from tritonsafe._guard import modules
from tritonsafe._reporting import log

_is_on = False


def _hook_loader(rewrite: Any) -> None:
    loader = rewrite.AssertionRewritingHook
    stock = loader.exec_module
    if getattr(stock, "is_ours", False):
        return

    @functools.wraps(stock)
    def exec_module(self: Any, module: ModuleType) -> None:
        """It goes past pytest's cache, which runs that are not guarded also read."""
        __tracebackhide__ = True
        name, path, code = module.__name__, str(module.__file__), None
        if _is_on and modules.is_wanted(name, path):
            modules.guarded.add(name)
            try:
                code = source.guarded_test_module(path, self.get_data(path), vars(module))
            except Mismatch as mismatch:
                log.warn(f"{name} is not guarded: {mismatch}")
        if code is None:
            stock(self, module)
        else:
            exec(code, vars(module))

    exec_module.is_ours = True  # type: ignore[attr-defined]
    loader.exec_module = exec_module


def start() -> None:
    global _is_on
    if not _is_on:
        _is_on = True
        _boot.watch(source.PYTEST, _hook_loader)


def stop() -> None:
    global _is_on
    _is_on = False
    _boot.unwatch(source.PYTEST, _hook_loader)

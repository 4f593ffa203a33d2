"""pytest compiles test files itself, ahead of every other import hook, to rewrite their asserts."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Callable

from tritonsafe._code import source
from tritonsafe._code.wrapping import WrapOnImport
from tritonsafe._errors import Mismatch
from tritonsafe._guard import modules
from tritonsafe._reporting import log


def _exec_module(stock: Callable[..., None], loader: Any, module: ModuleType) -> None:
    """It goes past pytest's cache, which runs that are not guarded also read."""
    __tracebackhide__ = True
    name, path, code = module.__name__, str(module.__file__), None
    if modules.is_wanted(name, path):
        modules.guarded.add(name)
        try:
            code = source.guarded_test_module(path, loader.get_data(path), vars(module))
        except Mismatch as mismatch:
            log.warn(f"{name} is not guarded: {mismatch}")
    if code is None:
        stock(loader, module)
    else:
        exec(code, vars(module))


_wrapping = WrapOnImport(f"{source.PYTEST}:AssertionRewritingHook.exec_module", _exec_module)
start, stop = _wrapping.start, _wrapping.stop

"""numba compiles from bytecode and does not know our helpers, so it is shown the stock code."""

from __future__ import annotations

import functools
import sys
from types import CodeType
from typing import Any

from tritonsafe import _boot
from tritonsafe._code.source import unguarded

_MODULE = "numba.core.bytecode"

_started = False


def _show_stock_code(module: Any) -> None:
    stock = module.get_code_object

    @functools.wraps(stock)
    def get_code_object(function: Any) -> Any:
        code = stock(function)
        return unguarded(code) if isinstance(code, CodeType) else code

    module.get_code_object = get_code_object


def start() -> None:
    global _started
    if not _started:
        _started = True
        _boot.watch(_MODULE, _show_stock_code)


def stop() -> None:
    global _started
    module: Any = sys.modules.get(_MODULE)
    if _started and module is not None:
        module.get_code_object = getattr(
            module.get_code_object, "__wrapped__", module.get_code_object
        )
    _boot.unwatch(_MODULE, _show_stock_code)
    _started = False

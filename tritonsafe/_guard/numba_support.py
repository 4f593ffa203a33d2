"""numba compiles from bytecode and does not know our helpers, so it is shown the stock code."""

from __future__ import annotations

from types import CodeType
from typing import Any, Callable

from tritonsafe._code.source import unguarded
from tritonsafe._code.wrapping import WrapOnImport


def _stock_code(get_code_object: Callable[[Any], Any], function: Any) -> Any:
    code = get_code_object(function)
    return unguarded(code) if isinstance(code, CodeType) else code


_wrapping = WrapOnImport("numba.core.bytecode:get_code_object", _stock_code)
start, stop = _wrapping.start, _wrapping.stop

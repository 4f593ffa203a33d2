"""What guarded code calls. It does nothing, and imports nothing heavy, until torch is imported."""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any, Callable

from tritonsafe import _boot
from tritonsafe._boot import OUR_PACKAGES

_is_dynamo_tracing: Callable[[], bool] = bool
_watched: tuple[type, ...] = ()
_subscripted: Any = None
_called: Any = None


def subscript(x: Any) -> Any:
    # Not isinstance, which would wake lazy proxies by asking for their __class__.
    if _is_dynamo_tracing() or not issubclass(type(x), _watched):
        return x
    return _subscripted(x)


def call(function: Any, site: str | None = None) -> Any:
    if _is_dynamo_tracing() or type(function) is not BuiltinFunctionType or _called is None:
        return function
    return _called(function, site)


def _connect() -> None:
    global _is_dynamo_tracing, _watched, _subscripted, _called
    from tritonsafe._dispatch import modes
    from tritonsafe._guard import calls, subscripts

    _is_dynamo_tracing, _subscripted = modes.is_dynamo_tracing, subscripts.Subscripted
    _watched, _called = subscripts.WATCHED, calls.guarded


_boot.watch("torch", lambda _: _boot.when_loaded(OUR_PACKAGES, _connect))

"""What guarded code calls. It does nothing, and imports nothing heavy, until torch is imported.

Functions that were saved by value name this module, so it may not move.
"""

from __future__ import annotations

from types import BuiltinFunctionType, SimpleNamespace
from typing import Any, Callable

from tritonsafe import _boot
from tritonsafe._boot import OUR_PACKAGES

_is_dynamo_tracing: Callable[[], bool] = bool
_watched: tuple[type, ...] = ()
_subscripted: Any = None
_called: Any = None


def subscript(x: Any) -> Any:
    """This and `call` are what code that was guarded and saved by the first release calls."""
    return _subscript(None, x)


def call(function: Any, site: str | None = None) -> Any:
    return _call((site, ""), function)


def _subscript(_: None, x: Any) -> Any:
    # Not isinstance, which would wake lazy proxies by asking for their __class__.
    if _is_dynamo_tracing() or not issubclass(type(x), _watched):
        return x
    return _subscripted(x)


def _call(site: Any, function: Any) -> Any:
    if _is_dynamo_tracing() or type(function) is not BuiltinFunctionType or _called is None:
        return function
    return _called(function, site)


_ON_LOADING = """getattr(
    getattr(__import__("sys").modules.get("tritonsafe._startup"), "started", False)
    and __import__("tritonsafe._guard.runtime", fromlist=["HELPERS"]),
    "HELPERS",
    inert,
)"""


class _Helpers:
    def __init__(self) -> None:
        self.subscript, self.call = _subscript, _call

    def __reduce__(self) -> Any:
        """Saved code is guarded again where tritonsafe is running, and is stock anywhere else."""
        return eval, (_ON_LOADING, {"inert": SimpleNamespace(subscript={}.get, call={}.get)})


HELPERS = _Helpers()


def _connect() -> None:
    global _is_dynamo_tracing, _watched, _subscripted, _called
    from tritonsafe._dispatch import modes
    from tritonsafe._guard import calls, subscripts

    _is_dynamo_tracing, _subscripted = modes.is_dynamo_tracing, subscripts.Subscripted
    _watched, _called = subscripts.WATCHED, calls.guarded


_boot.watch("torch", lambda _: _boot.when_loaded(OUR_PACKAGES, _connect))

"""What guarded code calls. It imports neither torch nor NumPy, and waits for them to be imported.

Functions that were saved by value name this module, so it may not move.
"""

from __future__ import annotations

import sys
import types
from typing import Any, Callable

from tritonsafe import _boot
from tritonsafe._boot import OUR_PACKAGES

_is_dynamo_tracing: Callable[[], bool] = bool
_watched: tuple[type, ...] = ()
_subscripts: Any = None

_callables: tuple[type, ...] = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodType,
    types.FunctionType,
)
#: torch's and NumPy's. Each gives a function behind its handler, or None if it is another's.
_libraries: list[Callable[[Any, str, Any], Any]] = []


# Not isinstance, in any of these: it would wake lazy proxies by asking for their __class__.


def _subscript(_: None, x: Any) -> Any:
    if _is_dynamo_tracing() or not issubclass(type(x), _watched):
        return x
    return _subscripts.Subscripted(x)


def _update(_: None, x: Any) -> Any:
    if _is_dynamo_tracing() or not issubclass(type(x), _watched):
        return x
    return _subscripts.Updated(x)


def _call(site: tuple[str, str] | None, function: Any) -> Any:
    if _is_dynamo_tracing() or not issubclass(type(function), _callables):
        return function
    name = getattr(function, "__name__", "")
    for guarded in _libraries:
        if (found := guarded(function, name, site or ("", ""))) is not None:
            return found
    return function


def _numpy(name: str, module: Any) -> Any:
    if _is_dynamo_tracing() or module is None or module is not sys.modules.get("numpy"):
        return module
    from tritonsafe._guard.renamed import numpy_with

    return numpy_with(name, module)


_ON_LOADING = """getattr(
    getattr(__import__("sys").modules.get("tritonsafe._startup"), "started", False)
    and __import__("tritonsafe._guard.runtime", fromlist=["FOUR_HELPERS"]),
    "FOUR_HELPERS",
    inert,
)"""


class _Helpers:
    def __init__(self) -> None:
        self.subscript, self.update, self.call, self.numpy = _subscript, _update, _call, _numpy

    def __reduce__(self) -> Any:
        """Saved code is guarded again where tritonsafe is running, and is stock anywhere else."""
        inert = types.SimpleNamespace(**dict.fromkeys(vars(self), {}.get))
        return eval, (_ON_LOADING, {"inert": inert})


#: Functions that were saved by value ask for this name, and run unguarded if it is missing.
FOUR_HELPERS = _Helpers()


def _connect_torch() -> None:
    global _is_dynamo_tracing, _watched, _subscripts
    from tritonsafe._dispatch import modes
    from tritonsafe._guard import calls, subscripts

    _is_dynamo_tracing, _subscripts = modes.is_dynamo_tracing, subscripts
    _watched = subscripts.WATCHED
    if calls.guarded not in _libraries:
        _libraries.insert(0, calls.guarded)


def _connect_numpy() -> None:
    global _callables
    from tritonsafe._guard import arrays

    if arrays.guarded not in _libraries:
        _callables += (arrays.FUNCTION_TYPE,)
        _libraries.append(arrays.guarded)


_boot.watch("torch", lambda _: _boot.when_loaded(OUR_PACKAGES, _connect_torch))
_boot.watch("numpy", lambda _: _boot.when_loaded(OUR_PACKAGES, _connect_numpy))

"""Reading and calling a framework's functions, whose parameters vary from release to release."""

from __future__ import annotations

import ast
import functools
import inspect
from types import FunctionType
from typing import Any, Callable, Mapping, Sequence

from tritonsafe.experimental import definition, ignoring

Function = Callable[..., Any]


def parameters_of(method: Function) -> tuple[str, ...]:
    """Those after `self`. It is quicker than `inspect`, for a call that may be small."""
    return tuple(method.__code__.co_varnames[1 : method.__code__.co_argcount])


def by_name(method: Function, args: Sequence[Any]) -> dict[str, Any]:
    """The arguments after `self`, by their parameters' names."""
    return dict(zip(parameters_of(method), args))


def class_of(method: Function) -> Any:
    return method.__globals__[method.__qualname__.partition(".")[0]]


def bare_instance(kind: type, **attributes: Any) -> Any:
    """One that has only these attributes, for a class that is costly to build."""
    instance: Any = object.__new__(kind)
    vars(instance).update(attributes)
    return instance


def syntax_tree(function: Function) -> ast.FunctionDef:
    return definition(function.__code__, function.__globals__)


@functools.lru_cache(maxsize=64)
def has_text(function: Function, text: str) -> bool:
    """For an estimate of memory alone. No result may rest on it."""
    with ignoring(OSError):
        return text in inspect.getsource(function)
    return False


def call_with(function: Function, /, *args: Any, **options: Any) -> Any:
    """Calls it with as many of `args` as it takes, since an older release lacks the last ones."""
    code = function.__code__
    taken = args if code.co_flags & inspect.CO_VARARGS else args[: code.co_argcount]
    return function(*taken, **options)


def with_globals(function: Function, changed: Mapping[str, Any]) -> FunctionType:
    """A copy of the function that sees other values for some of its module's names."""
    scope = {**function.__globals__, **changed}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def without_no_grad(function: Any) -> Any:
    """The function under that decorator. Any other may change the result, and stays."""
    is_torchs = getattr(function, "__globals__", {}).get("__name__") == "torch.utils._contextlib"
    return function.__wrapped__ if is_torchs else function


def methods_in_force(owner: Any, names: Sequence[str]) -> dict[str, Any]:
    """Those that it has. Unlike `Recognizer.methods`, this leaves out the ones they override."""
    found = {name: getattr(owner, name, None) for name in names}
    return {name: without_no_grad(x) for name, x in found.items() if x is not None}

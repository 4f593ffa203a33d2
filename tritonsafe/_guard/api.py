"""Guarding code that is already loaded."""

from __future__ import annotations

from types import FunctionType, ModuleType
from typing import Callable, Iterable, TypeVar

from tritonsafe import _settings
from tritonsafe._code import changes
from tritonsafe._errors import Mismatch
from tritonsafe._guard import numba_support
from tritonsafe._reporting import log

T = TypeVar("T")


def guard(target: T) -> T:
    """Repair the known crashes in a function, class or module, and return it. Also a decorator.

    The code is changed in place, so every alias, instance and subclass follows. A module's
    submodules are not included. Code that has no source, or no longer matches it, is left alone,
    with a warning if that is all there was. `deactivate` undoes the change.

    The stock op runs first, each operand is evaluated once, and only the errors that docs/guard.md
    lists are repaired. A call is recognised by its name, as in `x.op(...)`, `torch.op(x, ...)` or
    `torch.Tensor.op(x, ...)`. One case skips the stock op: a search of a GPU mask that has 2^30 to
    2^31 elements, where older CUDA builds fail with no error to catch.

    Guarded modules gain the globals `__tritonsafe__` and `__build_class__`. A file that itself uses
    the second is left alone. torch's warnings from a guarded op name the guard's frame.

    Code that dill or cloudpickle saves by value runs with or without tritonsafe. It is guarded
    again where tritonsafe is running, if its globals were saved with it. By default dill does not
    save a script's globals.
    """
    if isinstance(target, ModuleType):
        functions = loaded_functions(lambda function: function.__globals__ is vars(target))
    else:
        functions = changes.functions_of(target)
        if not functions and not isinstance(target, type):
            raise TypeError(
                f"target must be a Python function, class or module, got {type(target).__name__}"
            )
    if _settings.current.disable is not True:
        guard_or_warn(getattr(target, "__name__", target), functions, "guard")
    return target


def guard_or_warn(name: object, functions: list[FunctionType], owner: str) -> None:
    reasons = guard_each(functions, owner)
    if functions and len(reasons) == len(functions):
        log.warn(f"{name} is not guarded: {reasons[0]}")


def loaded_functions(wanted: Callable[[FunctionType], bool]) -> list[FunctionType]:
    """Those behind any decorator too. They are grouped by file, which is compiled once."""
    # From Python 3.11, the body of a module is a function too while it runs.
    found = (f for f in changes.all_functions() if wanted(f) and f.__code__.co_name != "<module>")
    return sorted(found, key=lambda f: f.__code__.co_filename)


def guard_each(functions: Iterable[FunctionType], owner: str) -> list[str]:
    """Guard what can be guarded, and return the reason for each function that cannot."""
    from tritonsafe._guard import runtime  # it loads the ops, which most processes never need

    numba_support.start()
    reasons = []
    for function in functions:
        try:
            changes.guard(function, owner, runtime.FOUR_HELPERS)
        except Mismatch as mismatch:
            reasons.append(str(mismatch))
    return reasons

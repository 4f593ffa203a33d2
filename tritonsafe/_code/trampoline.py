"""Code that only hands its arguments to a hook."""

from __future__ import annotations

import inspect
from types import CodeType
from typing import Any

from tritonsafe._errors import Mismatch

#: A global of each patched module: the table of hooks.
HOOKS = "__tritonsafe_hooks__"

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def trampoline(stock: CodeType, key: str) -> CodeType:
    """Code that can stand in for `stock`, and calls hook `key` with every argument.

    It claims `stock`'s file and line, so `inspect` and TorchScript still read the stock source.
    """
    if stock.co_flags & _SUSPENDS:
        raise Mismatch("a generator or coroutine cannot be replaced")
    names = iter(stock.co_varnames)
    positional = [next(names) for _ in range(stock.co_argcount)]
    keywords = [next(names) for _ in range(stock.co_kwonlyargcount)]
    rest = [f"*{next(names)}"] if stock.co_flags & inspect.CO_VARARGS else []
    extra = [f"**{next(names)}"] if stock.co_flags & inspect.CO_VARKEYWORDS else []

    arguments = [*positional, *rest, *(f"{name}={name}" for name in keywords), *extra]
    if stock.co_posonlyargcount:
        positional.insert(stock.co_posonlyargcount, "/")
    parameters = [*positional, *(rest or ["*"] * bool(keywords)), *keywords, *extra]
    # Code can only be swapped for code with as many free variables.
    free = ", ".join(stock.co_freevars)
    text = (
        f"def outer({free}):\n"
        f" def inner({', '.join(parameters)}): {f'nonlocal {free}; ' if free else ''}"
        f"return {HOOKS}[{key!r}]({', '.join(arguments)})"
    )
    code = compile(text, stock.co_filename, "exec", dont_inherit=True)
    for _ in ("outer", "inner"):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    same: dict[str, Any] = {
        name: getattr(stock, name)
        for name in ("co_name", "co_qualname", "co_firstlineno")
        if hasattr(stock, name)
    }
    return code.replace(**same)

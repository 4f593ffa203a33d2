"""Checking that a function is the one that a patch expects, which no version number can say."""

from __future__ import annotations

import ast
import inspect
from types import CodeType
from typing import Any, Callable, Iterable, Optional

from tritonsafe._code import changes

#: Given the stock function or class: why it is not the code that the patch expects, or None.
Check = Callable[[Any], Optional[str]]

#: What the check of a built-in row says if the row only names a gap, for `status`.
NO_PATCH = "tritonsafe has no patch for this code, so a crowded image can still overflow memory"


def _names(code: CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names, nested))


def _words(names: str | Iterable[str]) -> list[str]:
    return names.split() if isinstance(names, str) else list(names)


def expect(
    *,
    params: str | Iterable[str] | None = None,
    uses: str | Iterable[str] = (),
    only: str | Iterable[str] | None = None,
) -> Check:
    """A patch's check. Each argument is a list of names, or a string of them between spaces.

    Args:
        params: the function's parameters, in order.
        uses: globals and attributes that it must mention.
        only: if given, all that it may mention besides. Use this when a replacement would drop
            whatever a fork has added.
    """

    def check(target: Any) -> str | None:
        functions = [changes.stock_copy(function) for function in changes.functions_of(target)]
        if not functions:
            return "it is not a Python function"
        found = list(inspect.signature(functions[0]).parameters)
        if params is not None and found != _words(params):
            return f"its parameters are ({', '.join(found)}), not ({', '.join(_words(params))})"
        names: set[str] = set().union(*(_names(function.__code__) for function in functions))
        if missing := set(_words(uses)) - names:
            return f"it does not use {', '.join(sorted(missing))}"
        if only is not None and (extra := names - {*_words(uses), *_words(only), "AssertionError"}):
            return f"it has been changed to use {', '.join(sorted(extra))}"
        return None

    return check


def mentioned(definition: ast.AST) -> set[Any]:
    """The names, attributes and constants in a syntax tree."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.Constant: "value"}
    return {getattr(x, fields[type(x)]) for x in ast.walk(definition) if type(x) in fields}

"""Checks that the rows share."""

from __future__ import annotations

import ast
from typing import Any

from tritonsafe._code import source
from tritonsafe._errors import Mismatch
from tritonsafe._patches.expect import NO_PATCH
from tritonsafe._patches.selection import occurrences
from tritonsafe_plugins.common.arguments import Arguments, class_of, parameters_of


def definition(function: Any) -> ast.FunctionDef:
    return source.definition(function.__code__, function.__globals__)


def contains(expression: str, function: Any) -> None:
    occurrences(definition(function), expression)


def only_calls(expression: str, function: Any) -> str | None:
    """For an `Intercept` whose handler returns a plain function in the expression's place."""
    tree = definition(function)
    callees = {x.func for x in ast.walk(tree) if isinstance(x, ast.Call)}
    is_so = callees.issuperset(occurrences(tree, expression))
    return None if is_so else f"it does more with `{expression}` than call it"


def only_compares(expression: str, function: Any) -> str | None:
    """For an `Intercept` whose handler returns an object that has nothing but `==`."""
    tree = definition(function)
    tests = (x for x in ast.walk(tree) if isinstance(x, ast.Compare))
    compared = {x.left for x in tests if isinstance(x.ops[0], ast.Eq)}
    is_so = compared.issuperset(occurrences(tree, expression))
    return None if is_so else f"it does more with `{expression}` than compare it"


def lacks(expression: str, otherwise: str, function: Any) -> str | None:
    try:
        contains(expression, function)
    except Mismatch:
        return None
    return otherwise


def takes(row: str, check: Any, method: Any) -> Any:
    """Whether it passes the row's own `check`, and needs no argument that `row` does not name."""
    if check and (reason := check(method)):
        return reason
    names, named = parameters_of(method), Arguments(row, method.__code__).names
    if row and len(names) - len(method.__defaults__ or ()) > len(named):
        return f"its parameters are ({', '.join(names)}), and the plugin knows fewer"
    return None


def has_parameters(names: str, method: Any) -> str | None:
    missing = [name for name in names.split() if name not in parameters_of(method)]
    return f"it has no parameter {', '.join(missing)}" if missing else None


def does_the_work(worker: str, method: Any) -> str | None:
    """Whether the class of `method` has no `worker`, to which later releases have moved it."""
    return f"this release does the work in {worker}" if worker in vars(class_of(method)) else None


def has_no_patch(_: Any) -> str:
    """For a row that is there so that `status` does not call its codebase protected."""
    return NO_PATCH

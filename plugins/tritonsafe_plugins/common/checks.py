"""Checks for rows, besides `expect`. Each is given the stock function, and may skip the patch."""

from __future__ import annotations

import ast

from tritonsafe.experimental import Check, occurrences
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.installed import Function, class_of, parameters_of, syntax_tree


def contains(expression: str) -> Check:
    def check(function: Function) -> str | None:
        try:
            occurrences(syntax_tree(function), expression)
        except Mismatch as mismatch:
            return str(mismatch)
        return None

    return check


def lacks(expression: str, otherwise: str = "this release needs no patch") -> Check:
    """For a fault that later releases have mended, with that expression."""
    return lambda function: None if contains(expression)(function) else otherwise


def only_calls(expression: str) -> Check:
    """For an `Intercept` whose handler returns a plain function in the expression's place."""

    def check(function: Function) -> str | None:
        tree = syntax_tree(function)
        callees = {x.func for x in ast.walk(tree) if isinstance(x, ast.Call)}
        if callees.issuperset(occurrences(tree, expression)):
            return None
        return f"it does more with `{expression}` than call it"

    return check


def only_compares(expression: str) -> Check:
    """For an `Intercept` whose handler returns an object that has nothing but `==`."""

    def check(function: Function) -> str | None:
        tree = syntax_tree(function)
        tests = (x for x in ast.walk(tree) if isinstance(x, ast.Compare))
        compared = {x.left for x in tests if isinstance(x.ops[0], ast.Eq)}
        if compared.issuperset(occurrences(tree, expression)):
            return None
        return f"it does more with `{expression}` than compare it"

    return check


def has_parameters(*names: str) -> Check:
    def check(method: Function) -> str | None:
        missing = [name for name in names if name not in parameters_of(method)]
        return f"it has no parameter {', '.join(missing)}" if missing else None

    return check


def class_lacks(worker: str) -> Check:
    """For a method whose work later releases have moved to the method `worker`."""

    def check(method: Function) -> str | None:
        if worker in vars(class_of(method)):
            return f"this release does the work in {worker}"
        return None

    return check

"""Weak references to the user's tensors, which `torch.utils.swap_tensors` does not refuse.

It refuses any, since each would then show the other tensor. Ours are checked at each use.
"""

from __future__ import annotations

import ast
import weakref
from typing import Any

import torch.utils

from tritonsafe._code import changes
from tritonsafe._errors import Mismatch
from tritonsafe_kernels.errors import ignoring


class Weak(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ()


def _others(references: list[Any]) -> list[Any]:
    return [x for x in references if type(x) is not Weak]


def _select(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
    calls = (x for x in ast.walk(definition) if isinstance(x, ast.Call))
    return [(x, _others) for x in calls if getattr(x.func, "attr", "") == "getweakrefs"]


def allow_swapping() -> None:
    with ignoring(Mismatch):
        changes.intercept_once(getattr(torch.utils, "swap_tensors", None), "tritonsafe", _select)

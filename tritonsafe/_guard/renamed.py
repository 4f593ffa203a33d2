"""Guarded `np.int` and its kin. It does not import torch."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

from tritonsafe._code.families import NUMPY_RENAMED
from tritonsafe._reporting.repairs import report_repair


def numpy_with(name: str, numpy: Any) -> Any:
    """What to read the attribute `name` from. Asking NumPy for it would give a warning."""
    if name in vars(numpy) or name in getattr(numpy, "__deprecated_attrs__", ()):
        return numpy
    module, present = NUMPY_RENAMED[name].split(".")
    if not hasattr(sys.modules[module], present):
        return numpy
    shown = present if module == "builtins" else NUMPY_RENAMED[name]
    report_repair(
        f"numpy.{name}",
        f"NumPy {numpy.__version__} has dropped this name; used {shown}, which is the same thing",
        AttributeError(f"module 'numpy' has no attribute {name!r}"),
    )
    return SimpleNamespace(**{name: getattr(sys.modules[module], present)})

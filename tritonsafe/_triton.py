"""Whether Triton can run, found out without importing it until a kernel is wanted."""

from __future__ import annotations

import functools
import importlib
import os
import re
from typing import Any, Callable

import torch

from tritonsafe._errors import summary
from tritonsafe._startup import TRUE

OLDEST = (3, 6)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in TRUE


@functools.lru_cache(maxsize=None)
def import_problem() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return "Triton is not installed" if missing else f"Triton is broken ({summary(error)})"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        return f"Triton {version} is older than {OLDEST[0]}.{OLDEST[1]}, the oldest that is tested"
    return None


def problem(device: torch.device) -> str | None:
    """Why kernels cannot run on `device`, if they cannot."""
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreted()):
        return f"Triton needs a GPU, or TRITON_INTERPRET=1 for the CPU, and the device is {device}"
    return import_problem()


def launcher(family: str, name: str) -> Callable[..., Any]:
    """A function of `tritonsafe_kernels.<family>.kernel`, which is imported by its first call."""

    def launch(*args: Any) -> Any:
        return getattr(importlib.import_module(f"tritonsafe_kernels.{family}.kernel"), name)(*args)

    return launch

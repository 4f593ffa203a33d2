"""Whether Triton can run, found out without importing it until a kernel is wanted."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import sys
import sysconfig
from typing import Any, Callable, Tuple

import torch

from tritonsafe._boot import TRUE
from tritonsafe._errors import summary
from tritonsafe_kernels.errors import reraise_interruption

Version = Tuple[int, int]

#: The oldest Triton for a kernel that names no other.
OLDEST = (3, 1)

#: Triton 2 can miscompile in silence, so only the builds whose PTX the tests run are trusted.
TESTED_TRITON_2 = ("2.1.0", "2.2.0", "2.3.0", "2.3.1")

_OLDEST_INTERPRETER = (3, 6)
_OLDEST_CAPABILITY = (7, 0)

#: The GPUs for which Triton's compiler has died, and how.
compiler_crashes: dict[torch.device, str] = {}


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in TRUE


def problem(device: torch.device, oldest: Version = OLDEST) -> str | None:
    """Why a kernel that needs Triton `oldest` cannot run on `device`, if it cannot."""
    if device.type in ("cuda", "cpu") and is_interpreted():
        reason = import_problem(max(oldest, _OLDEST_INTERPRETER))
        return reason and f"{reason} under TRITON_INTERPRET=1"
    if device.type != "cuda":
        return f"Triton needs a GPU, or TRITON_INTERPRET=1 for the CPU, and the device is {device}"
    return (
        compiler_crashes.get(device)
        or import_problem(oldest)
        or _gpu_problem(device)
        or _toolchain_problem()
    )


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None


def importable_version() -> str | None:
    """Of whichever package provides `triton`. ROCm and nightly builds of torch use other names."""
    is_there = sys.modules.get("triton") or importlib.util.find_spec("triton")
    if (version := installed_version()) or not is_there:
        return version
    return version_of("triton")


def version_of(package: str) -> str:
    """That of the distribution which provides it, under whatever name."""
    for distribution in importlib.metadata.distributions():
        if package in (distribution.read_text("top_level.txt") or "").split():
            return distribution.version
    return "unknown"


def advice(device: torch.device) -> str | None:
    """Whether Triton is worth installing, if there is none."""
    if importable_version():
        return None
    missing = "Triton is not installed"
    if torch.version.hip:
        return f"{missing}. Reinstall torch from its ROCm index, which brings the right one."
    if device.type != "cuda" and not torch.version.cuda:
        return f"{missing}, and is not worth installing: its kernels need a GPU build of torch."
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return f"{missing}, and the triton extra is for Linux on x86-64. The torch paths are used."
    if device.type == "cuda" and (reason := _gpu_problem(device)):
        return f"{missing}, and is not worth installing: {reason}."
    return (
        f"{missing}. It is worth installing for training on a GPU, where the torch paths launch "
        'more kernels: `pip install ".[triton]"` in a clone of tritonsafe.'
    )


@functools.lru_cache(maxsize=None)
def import_problem(oldest: Version = OLDEST) -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:
        reraise_interruption(error)
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return "Triton is not installed" if missing else f"Triton is broken ({summary(error)})"
    return version_problem(version, oldest)


def version_problem(version: str, oldest: Version) -> str | None:
    number = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if number < oldest:
        return f"Triton {version} is older than {oldest[0]}.{oldest[1]}, which this kernel needs"
    # A nightly or a vendor's build has the `__version__` of a release, so ask the package.
    if number < (3, 0) and (torch.version.hip or installed_version() not in TESTED_TRITON_2):
        tested = ", ".join(TESTED_TRITON_2)
        return f"this build of Triton {version} is not one of the tested releases ({tested})"
    return None


@functools.lru_cache(maxsize=None)
def _gpu_problem(device: torch.device) -> str | None:
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or capability >= _OLDEST_CAPABILITY:
        return None
    needed, found = (".".join(map(str, pair)) for pair in (_OLDEST_CAPABILITY, capability))
    return f"Triton needs compute capability {needed}, and {device} has {found}"


@functools.lru_cache(maxsize=None)
def _toolchain_problem() -> str | None:
    """Triton builds a Python extension to reach the driver, and looks for its tools like this."""
    if sys.platform == "win32":  # triton-windows brings a compiler, and finds the headers itself
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        wanted = " or ".join(map(repr, compilers))
        return f"Triton needs a C compiler, and {wanted} was not found: install one, or set CC"
    folders = [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or ""]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += os.environ.get(variable, "").split(os.pathsep)
    if not any(os.path.exists(os.path.join(folder, "Python.h")) for folder in folders if folder):
        return f"Triton needs Python.h, which is not in {folders[0]}: install python3-dev"
    return None


def launcher(family: str, name: str) -> Callable[..., Any]:
    """A function of `tritonsafe_kernels.<family>.kernel`, which is imported by its first call."""

    def launch(*args: Any) -> Any:
        return getattr(importlib.import_module(f"tritonsafe_kernels.{family}.kernel"), name)(*args)

    return launch

"""Guarding whole modules as they are imported: `TRITONSAFE_GUARD`, `tritonsafe run` and plugins."""

from __future__ import annotations

import collections
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, Callable

from tritonsafe import _boot, _settings
from tritonsafe._boot import OUR_PACKAGES, RUN_PACKAGES, RUN_ROOT
from tritonsafe._code import source
from tritonsafe._errors import Mismatch
from tritonsafe._guard import api, numba_support, programs
from tritonsafe._reporting import log

#: The names of the modules that have been guarded.
guarded: set[str] = set()

_roots: list[str] = []
_run_packages: list[str] = []
#: The modules and packages that plugins guard, each with its own file or folder.
_claimed: dict[str, str] = {}


def is_within(name: str, package: str) -> bool:
    return f"{name}.".lower().startswith(f"{package}.".lower())


def is_wanted(name: str, path: Any) -> bool:
    if name.partition(".")[0] in OUR_PACKAGES or not isinstance(path, str):
        return False
    name = "__main__" if name == "__mp_main__" else name  # a spawned worker's name for the script
    return (
        any(is_within(name, package) for package in (*_settings.current.guard, *_run_packages))
        or any(is_within(name, p) and path.startswith(place) for p, place in _claimed.items())
        or any(programs.is_in_tree(path, root) for root in _roots if path)
    )


class GuardingLoader(SourceFileLoader):
    """Python's bytecode cache gets only stock code, so it stays right for unguarded runs."""

    def get_code(self, fullname: str) -> Any:
        load_stock = super().get_code
        return guarded_code(
            fullname, self.path, self.get_data(self.path), lambda: load_stock(fullname)
        )


def guarded_code(name: str, path: str, text: bytes, load_stock: Callable[[], Any]) -> Any:
    """The code to execute for module `name`. `load_stock` gives Python's errors and warnings."""
    guarded.add(name)
    if code := source.cached_module(path, text):
        return code
    stock = load_stock()
    try:
        return source.guarded_module(path, text)
    except Mismatch as mismatch:
        log.warn(f"{name} is not guarded: {mismatch}")
        return stock


def _adjust(spec: ModuleSpec) -> None:
    if type(spec.loader) is SourceFileLoader and is_wanted(spec.name, spec.origin):
        spec.loader = GuardingLoader(spec.loader.name, spec.loader.path)


def loaded() -> dict[str, dict[str, Any]]:
    """The globals of each module."""
    return {
        name: object.__getattribute__(module, "__dict__")  # vars() would wake a lazy module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
    }


def guard_loaded() -> None:
    """Guard the functions of the wanted modules that were executed without the guard."""
    names = {
        scope.get("__name__", name)
        for name, scope in loaded().items()
        if name not in guarded and is_wanted(name, scope.get("__file__"))
    } - guarded
    if names:
        guarded.update(names)
        functions = api.loaded_functions(lambda f: f.__globals__.get("__name__") in names)
        by_module = collections.defaultdict(list)
        for function in functions:
            # Leave out what dataclasses and their like have generated, which never has a source.
            if not function.__code__.co_filename.startswith("<string"):
                by_module[function.__globals__["__name__"]].append(function)
        for name, own in by_module.items():
            api.guard_or_warn(name, own, "import")


def _guard_wanted() -> None:
    numba_support.start()
    _boot.adjust_specs(_adjust)
    # One of them may be what is importing torch, and have yet to define its functions.
    named = (*_settings.current.guard, *_run_packages, *_claimed)
    packages = {name.partition(".")[0] for name in list(sys.modules)}
    wanted = [p for p in packages if any(is_within(name, p) for name in named)]
    _boot.when_loaded(tuple(wanted), guard_loaded)


def claim(module: ModuleType) -> None:
    """Guard a module or a package for a plugin. Another that takes its name later is left alone."""
    folders = [os.path.join(folder, "") for folder in getattr(module, "__path__", ())]
    _claimed[module.__name__] = folders[0] if folders else str(module.__file__)
    _guard_wanted()


def release(name: str) -> None:
    """What has been guarded stays so until `deactivate`."""
    _claimed.pop(name, None)


def start() -> bool:
    """Whether the user has asked for anything to be guarded."""
    _roots[:] = map(programs.folder_key, filter(None, os.environ.get(RUN_ROOT, "").split("\n")))
    _run_packages[:] = os.environ.get(RUN_PACKAGES, "").split()
    if _settings.current.disable is True or not (_settings.current.guard or _roots):
        return False
    _guard_wanted()
    return True


def stop() -> None:
    _boot.stop_adjusting(_adjust)
    numba_support.stop()
    guarded.clear()
    _claimed.clear()
    _roots.clear()
    _run_packages.clear()

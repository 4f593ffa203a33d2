"""Guarding whole modules as they are imported: `TRITONSAFE_GUARD` and `tritonsafe run`."""

from __future__ import annotations

import collections
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from tritonsafe import _boot, _settings
from tritonsafe._boot import OUR_PACKAGES, RUN_ROOT
from tritonsafe._code import source
from tritonsafe._errors import Mismatch
from tritonsafe._guard import api, numba_support
from tritonsafe._reporting import log

#: The names of the modules that have been guarded.
guarded: set[str] = set()

_root: str | None = None


def _folder(path: str) -> str:
    return os.path.join(os.path.normcase(os.path.realpath(path)), "")


_STANDARD_LIBRARY = _folder(os.path.dirname(os.__file__))


def is_in_tree(path: str) -> bool:
    """Whether a file is the project's own. An environment inside its folder is not."""
    if _root is None:
        return False
    path = _folder(path)
    inside = set(path[len(_root) :].split(os.sep))
    return (
        path.startswith(_root)
        and not inside & {"site-packages", "dist-packages"}
        and not path.startswith(_STANDARD_LIBRARY)
    )


def _is_wanted(name: str, path: Any) -> bool:
    if name.partition(".")[0] in OUR_PACKAGES or not isinstance(path, str):
        return False
    packages = tuple(f"{package}." for package in _settings.current.guard)
    return f"{name.lower()}.".startswith(packages) or (bool(path) and is_in_tree(path))


class GuardingLoader(SourceFileLoader):
    """The bytecode cache keeps only stock code, so it stays right for unguarded runs."""

    def get_code(self, fullname: str) -> CodeType | None:
        stock = super().get_code(fullname)
        return stock and guarded_code(fullname, stock, self.get_data(self.path))


def guarded_code(name: str, stock: CodeType, text: bytes) -> CodeType:
    """The code to execute for module `name`."""
    guarded.add(name)
    try:
        return source.guarded_module(stock, text)
    except Mismatch as mismatch:
        log.warn(f"{name} is not guarded: {mismatch}")
        return stock


def _adjust(spec: ModuleSpec) -> None:
    if type(spec.loader) is SourceFileLoader and _is_wanted(spec.name, spec.origin):
        spec.loader = GuardingLoader(spec.loader.name, spec.loader.path)


def guard_loaded() -> None:
    """Guard the functions of the wanted modules that were executed without the guard."""
    scopes = {
        name: object.__getattribute__(module, "__dict__")  # vars() would wake a lazy module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
    }
    names = {
        scope.get("__name__", name)
        for name, scope in scopes.items()
        if name not in guarded and _is_wanted(name, scope.get("__file__"))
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


def start() -> None:
    global _root
    _root = _folder(os.environ[RUN_ROOT]) if os.environ.get(RUN_ROOT) else None
    if _settings.current.disable is True or not (_settings.current.guard or _root):
        return
    numba_support.start()
    _boot.adjust_specs(_adjust)
    # One of them may be what is importing torch, and have yet to define its functions.
    packages = {name.partition(".")[0] for name in list(sys.modules) if _is_wanted(name, "")}
    _boot.when_loaded(tuple(packages), guard_loaded)


def stop() -> None:
    _boot.stop_adjusting(_adjust)
    numba_support.stop()
    guarded.clear()

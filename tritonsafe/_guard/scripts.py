"""Running a script under the guard, in `tritonsafe run` and in the processes that it starts."""

from __future__ import annotations

import builtins
import functools
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from tritonsafe import _boot, _settings
from tritonsafe._guard import modules

_replaced_mains: list[ModuleType] = []  # their frames are still running


def run(script: str) -> None:
    """Run a file as `python script` would. `sys.argv` is already set."""
    path = os.path.abspath(script)
    main: Any = ModuleType("__main__")
    main.__file__, main.__builtins__, main.__cached__ = path, builtins, None
    main.__loader__ = SourceFileLoader("__main__", path)
    _replaced_mains.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):  # -I, -P
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    elif sys.path[:1] == [script]:  # Python has put it there, taking it for an archive
        del sys.path[0]
    modules.guarded.add("__main__")
    try:
        text = main.__loader__.get_data(path)
        code = compile(text, path, "exec", dont_inherit=True)
        if _settings.current.disable is not True:
            code = modules.guarded_code("__main__", code, text)
        exec(code, vars(main))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # the script's alone
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


class _ChildScript:
    """Python asks the path hooks whether a script is importable, as a zip file is.

    Saying yes is the one way to have a say in how `python script.py` compiles it.
    """

    def __init__(self, path: str) -> None:
        is_the_interpreter_asking = sys._getframe().f_back is None  # and not runpy, or an import
        if not (is_the_interpreter_asking and path.endswith(".py") and modules.is_in_tree(path)):
            raise ImportError(path)
        if not os.path.isfile(path):
            raise ImportError(path)
        self._path = path

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        del sys.path_importer_cache[self._path]
        return compile(f"import {__name__} as s; s.run({self._path!r})", "<tritonsafe>", "exec")


def _guard_after_preparing(spawn: Any) -> None:
    """A spawned process loads its parent's script with `runpy`, past every import hook."""
    stock = spawn.prepare

    @functools.wraps(stock)
    def prepare(data: Any) -> None:
        stock(data)
        modules.guarded.discard("__mp_main__")  # it was half executed when torch was imported
        modules.guard_loaded()

    spawn.prepare = prepare


def follow_into_child() -> None:
    """Called at the start of each Python process that descends from `tritonsafe run`."""
    sys.path_hooks.insert(0, _ChildScript)
    _boot.watch("multiprocessing.spawn", _guard_after_preparing)

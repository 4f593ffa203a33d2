"""Running a program under the guard, in `tritonsafe run` and in the processes that it starts."""

from __future__ import annotations

import builtins
import functools
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from tritonsafe import _boot, _settings
from tritonsafe._code.wrapping import Function, wrap
from tritonsafe._guard import modules, shadowing

#: Whether `tritonsafe run` is running the program in this very process.
is_run_by_command = False

#: Whether Python puts the program's folder first on the path. It does not under -I and -P.
_ADDS_A_FOLDER = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))

_replaced_mains: list[ModuleType] = []  # their frames are still running


def _new_main(first_on_path: str) -> Any:
    main: Any = ModuleType("__main__")
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    main.__builtins__ = builtins
    _replaced_mains.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    if _ADDS_A_FOLDER:
        sys.path[0] = first_on_path
        shadowing.give_way_to(first_on_path)
    return main


def give_way_to_the_program() -> None:
    """At start-up, before Python has put the program's folder on the path."""
    program = getattr(sys, "argv", [""])[0]
    if _ADDS_A_FOLDER:
        is_here = program in ("", "-", "-c", "-m")
        shadowing.give_way_to("" if is_here else os.path.dirname(os.path.realpath(program)))


def _die_as_python_does(error: Exception) -> None:
    """Its traceback begins at the program."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("tritonsafe."):
        frames = frames.tb_next
    sys.last_value = error.with_traceback(frames)
    sys.excepthook(type(error), error, frames)
    sys.exit(1)


def run(script: str) -> None:
    """Run a file as `python script` would. `sys.argv` is already set."""
    path = os.path.abspath(script)
    main = _new_main(os.path.dirname(os.path.realpath(path)))
    main.__file__, main.__cached__ = path, None
    main.__loader__ = SourceFileLoader("__main__", path)
    if sys.path[:1] == [script]:  # Python has put it there, taking it for an archive
        del sys.path[0]
    text = main.__loader__.get_data(path)
    compile_stock = functools.partial(compile, text, path, "exec", dont_inherit=True)
    try:
        if _settings.current.disable is True:
            exec(compile_stock(), vars(main))
        else:
            exec(modules.guarded_code("__main__", path, text, compile_stock), vars(main))
    except Exception as error:
        _die_as_python_does(error)


def run_module(name: str, arguments: list[str]) -> None:
    """Run a module as `python -m name` would, by the function that Python itself calls."""
    import runpy

    _new_main(os.getcwd())
    sys.argv = ["-m", *arguments]
    try:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    except Exception as error:
        _die_as_python_does(error)


class _ChildScript:
    """Python asks the path hooks whether a script is importable, as a zip file is.

    Saying yes is the one way to have a say in how `python script.py` compiles it.
    """

    def __init__(self, path: str) -> None:
        is_the_interpreter_asking = sys._getframe().f_back is None  # and not runpy, or an import
        if not (is_the_interpreter_asking and path.endswith(".py") and os.path.isfile(path)):
            raise ImportError(path)
        if not modules.is_wanted("__main__", path):
            raise ImportError(path)
        self._path = path

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        del sys.path_importer_cache[self._path]
        return compile(f"import {__name__} as s; s.run({self._path!r})", "<tritonsafe>", "exec")


def _guard_after_preparing(stock: Function) -> Function:
    """A spawned process loads its parent's script with `runpy`, past every import hook."""

    def prepare(data: dict[str, Any]) -> None:
        stock(data)
        modules.guarded.discard("__mp_main__")  # it was half executed when torch was imported
        modules.guard_loaded()

    return prepare


def start() -> None:
    """At start-up this guards the script that Python is about to run, or to spawn a worker from."""
    if _ChildScript not in sys.path_hooks:
        sys.path_hooks.insert(0, _ChildScript)
        _boot.watch("multiprocessing.spawn", lambda x: wrap(x, "prepare", _guard_after_preparing))

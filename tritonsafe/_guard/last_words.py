"""One last line, when a process dies of an error that the guard repairs or can explain.

It goes by the message and the failing line, so it cannot foresee a `-1` that is unknowable or a
bound that is fractional. Those get their note in the guarded run.

Operators such as `+` are not rewritten, since that would slow every one of them. So the note for
arithmetic on two devices is printed here, and is not on the exception.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import traceback
from typing import Any, Callable

from tritonsafe import _settings
from tritonsafe._code import changes
from tritonsafe._code.risky_sites import RUNTIME
from tritonsafe._errors import has_note
from tritonsafe._guard import modules, notebooks, programs
from tritonsafe._reporting import closing, deaths, log, notes


def watch_cells() -> None:
    if shell := notebooks.current_shell():
        shell.events.register("post_run_cell", _after_cell)


def unwatch_cells() -> None:
    if shell := notebooks.current_shell():
        with contextlib.suppress(ValueError):
            shell.events.unregister("post_run_cell", _after_cell)


def at_exit(argv: list[str], folder: str) -> None:
    """It is given the program's arguments and folder, from before it could well change them."""
    if (error := deaths.fatal_error()) is not None:
        closing.close()  # the summaries would come after
        _speak(error, lambda file: _command_for(file, argv, folder))


def _after_cell(result: Any) -> None:
    if error := getattr(result, "error_in_exec", None):
        deaths.tell(error)
        _speak(error, _in_a_notebook)


def _speak(error: BaseException, remedy: Callable[[str], str]) -> None:
    from tritonsafe._guard import diagnosis

    with contextlib.suppress(Exception):  # a second traceback would only hide the first
        if has_note(error):
            return
        place = diagnosis.repairable_at(error)
        if place and not _is_guarded(place.file, error):
            log.warn(f"the guard repairs this kind of error. {remedy(place.file)}")
        elif _is_guard_in_use(error) and (note := notes.for_message(str(error))):
            log.warn(note)


def _is_guard_in_use(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return bool(modules.guarded) or any(changes.is_guarded(frame.f_code) for frame in frames)


def _module_of(file: str) -> str | None:
    loaded = list(modules.loaded().items())
    return next((name for name, scope in loaded if scope.get("__file__") == file), None)


def _is_guarded(file: str, error: BaseException) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = [code for code in codes if code.co_filename == file][-1:]
    return _module_of(file) in modules.guarded or any(RUNTIME in code.co_names for code in last)


def _in_a_notebook(file: str) -> str:
    if name := _module_of(file):
        return f"Run: import tritonsafe, {name}; tritonsafe.guard({name})"
    return "Run %load_ext tritonsafe, and then this cell again."


def _package_of(file: str) -> str:
    """By its place on the path, since a worker may have imported what this process has not."""
    folders = [os.path.join(os.path.abspath(folder), "") for folder in map(str, sys.path)]
    root = max((folder for folder in folders if file.startswith(folder)), key=len, default="")
    name = _module_of(file) or os.path.splitext(file[len(root) :])[0].replace(os.sep, ".")
    return name.partition(".")[0]


def _command_for(file: str, argv: list[str], folder: str) -> str:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    script, *arguments = argv
    if spec is not None and spec.name != "__main__":
        name = spec.name[: -len(".__main__")] if spec.name.endswith(".__main__") else spec.name
        program, tree, own = ["-m", name], None, programs.own_packages([name])
    elif script in ("", "-", "-c"):
        program, tree, own = [], None, []
    else:
        own = programs.own_packages(programs.console_modules(script))
        program, tree = [script], None if own else script
    names = list(_settings.current.guard)
    root = programs.folder_key(programs.source_tree(tree, folder))
    if not programs.is_in_tree(file, root) and _package_of(file) not in (*own, "__main__"):
        names.append(_package_of(file))
    run = shlex.join(["tritonsafe", "run", *(["--guard", ",".join(names)] if names else [])])
    command = shlex.join([*program, *arguments])
    # A launcher's own arguments are not known here, and a control character must not be printed.
    if program and command.isprintable() and "TORCHELASTIC_RUN_ID" not in os.environ:
        return f"Run instead: {run} {command}"
    return f"Run the same command with this before it: {run}"

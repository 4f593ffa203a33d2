"""Which code belongs to a program: its source tree, and the package that it starts in."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Sequence

from tritonsafe._boot import OUR_PACKAGES

_MARKERS = (".git", "pyproject.toml", "setup.py")


def folder_key(path: str) -> str:
    return os.path.join(os.path.normcase(os.path.realpath(path)), "")


_STANDARD_LIBRARY = folder_key(os.path.dirname(os.__file__))


#: Every import asks, and resolving a path costs a system call for each of its parts.
_known_folder_key = functools.lru_cache(maxsize=None)(folder_key)


def is_in_tree(path: str, root: str) -> bool:
    """Whether a file is the project's own. An environment inside its folder is not."""
    is_plain = os.path.isabs(path) and not os.path.islink(path)
    path = _known_folder_key(os.path.dirname(path)) if is_plain else folder_key(path)
    inside = set(path[len(root) :].split(os.sep))
    return (
        path.startswith(root)
        and not inside & {"site-packages", "dist-packages"}
        and not path.startswith(_STANDARD_LIBRARY)
    )


def source_tree(script: str | None, here: str) -> str:
    """The project that holds `script`; failing that, the working folder `here` or the script's own.

    With no script, it is the project that holds `here`.
    """
    working = Path(here).resolve()
    folder = (working / script).resolve().parent if script else working
    for candidate in (folder, *folder.parents):
        if any((candidate / marker).exists() for marker in _MARKERS):
            return str(candidate)
    return str(working if working in folder.parents and working != working.parent else folder)


def script_among(words: Sequence[str]) -> str | None:
    """The Python file in a launcher's command line."""
    return next((word for word in words if word.endswith(".py") and os.path.isfile(word)), None)


def console_modules(command: str) -> list[str]:
    """The module in which a console script such as `yolo` starts, if `command` is one."""
    from tritonsafe._code import discovery

    name = os.path.basename(command)
    points = discovery.entries("console_scripts")
    return [point.module for point in points if name in (point.name, f"{point.name}.exe")]


def own_packages(modules: Sequence[str]) -> list[str]:
    """The packages to guard for a program that starts in `modules`. torch's are its launchers."""
    packages = (module.partition(".")[0] for module in modules)
    return [
        name for name in packages if name.isidentifier() and name not in ("torch", *OUR_PACKAGES)
    ]

"""`tritonsafe run`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from tritonsafe._boot import RUN_ROOT
from tritonsafe._guard import modules, scripts

_MARKERS = (".git", "pyproject.toml", "setup.py")


def source_tree(script: Path) -> Path:
    """The project that holds `script`; failing that, the working folder or the script's own."""
    for folder in script.parents:
        if any((folder / marker).exists() for marker in _MARKERS):
            return folder
    here = Path.cwd().resolve()
    return here if here in script.parents and here != here.parent else script.parent


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("script", help="a Python file")
    parser.add_argument("args", nargs="*", help="passed to the script as they are")
    script = parser.parse_args(argv[:1]).script
    if not os.path.isfile(script):
        parser.error(f"script must be a Python file, and there is none at {script!r}")
    os.environ[RUN_ROOT] = str(source_tree(Path(script).resolve()))
    modules.start()
    sys.argv = argv
    scripts.run(script)
    return 0

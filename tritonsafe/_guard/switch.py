"""Switching on what `TRITONSAFE_GUARD` and `tritonsafe run` ask for, and reporting any miss."""

from __future__ import annotations

import atexit
import os
import sys

from tritonsafe import _settings
from tritonsafe._boot import RUN_ROOT
from tritonsafe._guard import api, modules, notebooks, pytest_support, scripts
from tritonsafe._reporting import log


def start() -> None:
    if not modules.start():
        return
    pytest_support.start()
    if os.environ.get(RUN_ROOT) or "__main__" in _settings.current.guard:
        notebooks.start()
        scripts.start()
    atexit.unregister(report_unmatched)
    atexit.register(report_unmatched)


def guard_notebook() -> None:
    if _settings.current.disable is not True:
        notebooks.start()
        api.guard(sys.modules["__main__"])


def stop() -> None:
    atexit.unregister(report_unmatched)
    pytest_support.stop()
    notebooks.stop()
    modules.stop()


def _is_the_program() -> bool:
    """The variable also reaches launchers, workers and tools, which import little of it."""
    process = sys.modules.get("multiprocessing.process")
    if (process and process.parent_process()) or "torch.distributed.run" in sys.modules:
        return False
    return "torch" in sys.modules or scripts.is_run_by_command


def report_unmatched() -> None:
    """At exit, since until then any name may yet be imported."""
    for name in _settings.current.guard if _is_the_program() else ():
        if not any(modules.is_within(module, name) for module in modules.guarded):
            log.warn_once(
                ("unmatched", name),
                f"TRITONSAFE_GUARD or --guard names {name!r}, but this process imported no such "
                "module from source, so that guarded nothing. Give the name as `import` takes it; "
                "the script itself is __main__.",
            )

"""The hook that `tritonsafe.pth` runs in every Python process, sometimes twice.

It only arranges to be called back when torch is imported. Installed `.pth` files name this module
and `start`, so neither may move.
"""

import os
import sys

from tritonsafe import _boot
from tritonsafe._boot import OUR_PACKAGES, RUN_ROOT, TRUE

started = False
has_hook_run = False


def start() -> None:
    global has_hook_run
    is_first, has_hook_run = not has_hook_run, True
    begin()
    if is_first and os.environ.get(_boot.DRILL):
        _start_drill()
    if _boot.loaded_for_the_guard:
        from tritonsafe._guard import scripts

        scripts.give_way_to_the_program()


def _start_drill() -> None:
    """Python would carry on after an error here, and the job would then run for real."""
    before = set(sys.modules)
    try:
        __import__("tritonsafe._drill.job", fromlist=["start"]).start(os.environ[_boot.DRILL])
    except Exception as error:
        _boot.write_to_stderr(f"tritonsafe: this process cannot be drilled: {error!r}\n")
        _boot.reraise_interruption(error)
        os._exit(1)
    _boot.loaded_for_the_guard |= set(sys.modules) - before


def begin() -> None:
    """`import tritonsafe` calls this too, for a process in which the hook did not run."""
    global started
    if started or os.environ.get("TRITONSAFE_DISABLE", "").strip().lower() in TRUE:
        return
    started = _boot.activates_with_torch = True
    _boot.watch("torch", _on_torch)
    if os.environ.get("TRITONSAFE_GUARD") or os.environ.get(RUN_ROOT):
        before = set(sys.modules)
        from tritonsafe._guard import switch

        switch.start()
        _boot.loaded_for_the_guard = set(sys.modules) - before


def _on_torch(_: object) -> None:
    _boot.unwatch("torch", _on_torch)
    if _boot.activates_with_torch:
        # If one of our own modules is importing torch, plugins cannot import from it yet.
        _boot.when_loaded(OUR_PACKAGES, _activate)


def _activate() -> None:
    from tritonsafe._patches.activation import activate

    activate()

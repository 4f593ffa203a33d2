"""The hook that `tritonsafe.pth` runs in every Python process, sometimes twice.

It only arranges to be called back when torch is imported.
"""

import os

from tritonsafe._boot import imports

TRUE = ("1", "true", "yes", "on")

#: Set by `tritonsafe run` for itself and its children: the source tree to guard.
RUN_ROOT = "_TRITONSAFE_RUN_ROOT"

started = False


def start() -> None:
    global started
    if started or os.environ.get("TRITONSAFE_DISABLE", "").strip().lower() in TRUE:
        return
    started = True
    imports.watch("torch", _on_torch)
    if os.environ.get("TRITONSAFE_GUARD") or os.environ.get(RUN_ROOT):
        from tritonsafe._guard import modules, scripts

        modules.start()
        if os.environ.get(RUN_ROOT):
            scripts.follow_into_child()


def cancel() -> None:
    """Stop waiting for torch."""
    imports.unwatch("torch", _on_torch)


def _on_torch(_: object) -> None:
    cancel()
    # If one of our own modules is importing torch, plugins cannot import from it yet.
    imports.when_loaded(imports.OUR_PACKAGES, _activate)


def _activate() -> None:
    from tritonsafe._patches.activation import activate

    activate()

"""What the backward pass, a GradScaler and the end of the process call."""

from __future__ import annotations

import ast
import os
import threading
from typing import Any, Sequence

from torch import Tensor

from tritonsafe import _boot, _settings, _skip
from tritonsafe._code import changes
from tritonsafe._data import steps
from tritonsafe._data.current import Held
from tritonsafe._dispatch import modes
from tritonsafe._errors import Mismatch
from tritonsafe._nan import onset, watching
from tritonsafe._nan.onset import Finding
from tritonsafe._nan.watch import Watch, as_loss
from tritonsafe._reporting import closing, deaths
from tritonsafe._reporting.causes import Cause
from tritonsafe_kernels.errors import ignoring

#: By thread.
_watches: dict[int, Watch] = {}
_of_the_parent: list[Watch] = []
_is_on = False


def _watch() -> Watch:
    thread = threading.get_ident()
    return _watches.get(thread) or _watches.setdefault(thread, Watch())


@watching.hook
def start(_: None) -> None:
    """A pass over a loader begins. A drill checks every step itself, and so does skipping."""
    global _is_on
    _is_on = _settings.current.watch_nan and _boot.DRILL not in os.environ and not _skip.limit()
    if _is_on:
        closing.at_exit(_at_exit)
        with ignoring(Mismatch):
            changes.intercept_once(modes.GRAD_SCALER.scale, "tritonsafe", _select_unscaled)
        modes.never_compile(_on_scaling)


def _select_unscaled(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
    """The `outputs` of `outputs * scale`. A scaled loss may overflow in the ordinary way."""
    products = (x for x in ast.walk(definition) if isinstance(x, ast.BinOp))
    return [
        (x.left, _on_scaling) for x in products if getattr(x.left, "id", "") in ("outputs", "val")
    ]


def _on_scaling(loss: Tensor) -> Tensor:
    return loss if modes.is_capturing() else modes.call_outside_graph(_note_unscaled, loss)


@watching.hook
def _note_unscaled(loss: Tensor) -> None:
    if _is_on:
        watch = _watch()
        watch.unscaled, watch.judge.has_scaler = as_loss(loss), True


@watching.hook
def before_backward(roots: Sequence[Any], held: Held) -> None:
    if _is_on:
        _watch().before_backward(roots, held)


@watching.hook
def after_backward(_: None) -> None:
    if _is_on:
        _watch().after_backward()


@watching.hook
def on_pause(_: None) -> None:
    if _is_on and (watch := _watches.get(threading.get_ident())):
        watch.on_pause()


def stop() -> None:
    """The user has been told, with the error that ended the run."""
    _watches.pop(steps.thread or 0, None)


def _at_exit() -> None:
    deaths.finish()
    for watch in list(_watches.values()) if watching.is_on else ():
        with ignoring(Exception):  # the GPU has failed
            watch.judge.tell(watch.settle())


def present_finding() -> Finding | None:
    """The NaN that the program is still under."""
    watch = _watches.get(steps.thread or 0)
    if watch is None or not watching.is_on:
        return None
    with ignoring(Exception):  # the GPU has failed
        are_ruined, judge = watch.settle(), watch.judge
        if found := judge.onset:
            last = judge.steps[-1]
            is_recent = any(x.request.serial >= steps.requests - 2 for x in last.held.batches)
            if are_ruined or last.number > found.step or (is_recent and not last.is_sound):
                return Finding(found, are_ruined)
    return None


def climb() -> Cause | None:
    """For a program that stops at a loss that is not finite, before its backward pass."""
    watch = _watches.get(steps.thread or 0)
    found = (x.loss for x in watch.judge.steps if x.is_loss_finite) if watch else ()
    return onset.climb([x for x in found if x is not None])


def _forget() -> None:
    """In a forked child, freeing the parent's CUDA events would abort the process."""
    _of_the_parent.extend(_watches.values())
    _watches.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)

"""Putting the statistics back when a GradScaler skips a step that has ruined them.

They are copied as the step first enters autocast. Each rank looks only at its own, so no collective
is added: under SyncBatchNorm all are ruined together, and DDP goes on broadcasting rank 0's.
"""

from __future__ import annotations

import ast
import collections
import os
import threading
import weakref
from typing import Any, Callable

from torch import autocast, is_grad_enabled

from tritonsafe._code import changes
from tritonsafe._code.risky_sites import called_name
from tritonsafe._data import suspects
from tritonsafe._dispatch import modes
from tritonsafe._errors import Mismatch
from tritonsafe._nan.readings import Readings
from tritonsafe._norms import keeping, layers
from tritonsafe._norms.snapshot import Snapshot
from tritonsafe._reporting import closing
from tritonsafe._reporting.repairs import call_site, record_repair
from tritonsafe_kernels.errors import ignoring


class _Keeper:
    """The copies for one thread's steps."""

    def __init__(self) -> None:
        #: The latest first. It may be ruined already, if part of the model runs before autocast.
        self.snapshots: collections.deque[Snapshot] = collections.deque(maxlen=2)
        #: Whether the next autocast begins a step.
        self.is_due = True
        #: Whether the statistics have been copied since the last `update`, and a step tried.
        self.has_copied = self.has_stepped = False
        self.optimiser: Callable[[], Any] = lambda: None
        self.readings = Readings()

    def mend(self) -> None:
        mended = [mend(snapshot, self.optimiser()) for snapshot in self.snapshots]
        if any(mended):  # or two bad steps in a row could leave no good copy
            self.snapshots.appendleft(Snapshot(is_whole=True))

    def mend_on_the_device(self) -> None:
        """A fused optimiser skips the step there, and the host never learns of it."""
        closing.at_exit(self.finish)
        outcomes, is_complete = self.snapshots[0].keep_finite()
        for is_finite in outcomes:
            self.readings.add([is_finite], _report_late)
        self.has_copied, self.is_due = is_complete, False

    def finish(self) -> None:
        with ignoring(Exception):  # the GPU has failed
            self.readings.wait()


class _Threads(threading.local):
    #: Only one that has made or stepped a scaler has it. `DataParallel` enters autocast in others.
    keeper: _Keeper | None = None


_thread = _Threads()
_of_the_parent: list[_Keeper | None] = []


def _keeper() -> _Keeper:
    _thread.keeper = _thread.keeper or _Keeper()
    return _thread.keeper


def _intercept(function: Any, callee: str, hook: changes.Hook, argument: bool = False) -> None:
    """Pass the result of each call of `callee` in `function` through `hook`, or its argument."""

    def when_eager(value: Any) -> Any:
        if modes.is_capturing() or modes.is_intercepted():
            return value
        return modes.call_outside_graph(hook, value)

    def selector(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
        calls = (x for x in ast.walk(definition) if isinstance(x, ast.Call))
        chosen = (x for x in calls if called_name(x) == callee)
        return [(x.args[0] if argument else x, when_eager) for x in chosen]

    modes.never_compile(when_eager)
    changes.intercept_once(function, "tritonsafe", selector)


@keeping.hook
def start(_: object) -> None:
    """A scaler that is enabled is being made or unpickled."""
    with ignoring(Mismatch):  # torch has no source here
        _intercept(modes.GRAD_SCALER.step, "id", _on_step, argument=True)
        _intercept(modes.GRAD_SCALER._maybe_opt_step, "sum", _on_overflows)
        _intercept(modes.GRAD_SCALER.update, "defaultdict", _on_update)
        _intercept(autocast.__enter__, "is_autocast_cache_enabled", _on_autocast)
        layers.follow()
        keeper = _keeper()
        keeper.is_due = True
        if not (modes.is_capturing() or modes.is_intercepted()):
            keeper.snapshots.appendleft(Snapshot(is_whole=True))


@keeping.hook
def _on_autocast(_: object) -> None:
    keeper = _thread.keeper
    if not (keeper and keeper.is_due and is_grad_enabled()):
        return
    if snapshot := Snapshot():
        keeper.snapshots.appendleft(snapshot)
        keeper.is_due, keeper.has_copied = False, True


@keeping.hook
def _on_step(optimiser: Any) -> None:
    keeper = _keeper()
    keeper.is_due = keeper.has_stepped = True
    keeper.optimiser = weakref.ref(optimiser)
    if keeper.snapshots and getattr(optimiser, "_step_supports_amp_scaling", False):
        is_on_a_gpu = any(x.is_cuda for y in optimiser.param_groups for x in y["params"][:1])
        if not is_on_a_gpu:
            keeper.mend()
        elif keeper.snapshots[0]:
            keeper.mend_on_the_device()


@keeping.hook
def _on_overflows(count: float) -> None:
    if count:
        _keeper().mend()


@keeping.hook
def _on_update(_: object) -> None:
    keeper = _keeper()
    if not keeper.has_stepped:  # the loop has left the step out by itself
        keeper.mend()
        keeper.is_due = True
    if not keeper.has_copied:  # a compiled model may have its autocast within its graph
        keeper.snapshots.appendleft(Snapshot(is_whole=True))
    keeper.has_copied = keeper.has_stepped = False


def mend(snapshot: Snapshot, optimiser: Any = None) -> bool:
    """If any layer is ruined, restore it and those of the optimiser, which saw the same batch."""
    if not (ruined := snapshot.ruined()):
        return False
    detail = f"a step that was not taken left those of {len(ruined):,} layer(s) not finite"
    _report(detail, [x.as_image() for x in suspects.of_this_step() if x.objects is not None])
    trained = {id(x) for group in getattr(optimiser, "param_groups", ()) for x in group["params"]}
    others = [
        x for x in layers.norms() if id(getattr(x, "_parameters", {}).get("weight")) in trained
    ]
    snapshot.restore(set(map(id, [*ruined, *others])))
    return True


def _report_late(are_finite: list[float]) -> None:
    if not all(are_finite):
        _report("a recent step left some not finite", [])


def _report(detail: str, images: list[Any]) -> None:
    detail += "; put back the statistics from before it"
    record_repair("running_statistics", detail, call_site(), named=images)


def _forget() -> None:
    """In a forked child, freeing the parent's CUDA events would abort the process."""
    _of_the_parent.append(_thread.keeper)
    _thread.keeper = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)

"""The one rescue: the stock code while it fits, and else other code, which is logged."""

from __future__ import annotations

import math
from typing import Any, Callable, Hashable, NamedTuple, Sequence

import torch

from tritonsafe._dispatch.memory import fits, is_safe_to_try
from tritonsafe._errors import Mismatch, add_note, summary
from tritonsafe._patches.fallback import Attempts, Thunk
from tritonsafe._patches.usage import FAILED
from tritonsafe._reporting import images, log
from tritonsafe._reporting.repairs import call_site, record_repair
from tritonsafe_kernels.errors import is_out_of_memory

#: What the log says that a rescue did.
IN_PIECES = "ran the stock code in pieces"
OWN_CODE = "used tritonsafe's own code"


class Workload(NamedTuple):
    """One call, as a rescue weighs and reports it."""

    #: What the log calls it.
    op: str
    #: Its size in words, such as "5,000 masks".
    size: str
    #: The stock code's peak, or `math.inf` if it would fail with any amount of memory.
    peak_bytes: float
    device: torch.device
    #: The objects in its fullest image, by which that image is named. `math.inf` names the
    #: fullest of the batch, and 0 none.
    boxes: float


class Rescue(NamedTuple):
    run: Thunk
    #: What the log says that it did.
    done: str
    #: Its key in `Attempts`. One that has already failed is not run again.
    key: Hashable = "rescue"
    #: Gives a reason not to run it, or None.
    why_not: Callable[[], str | None] = lambda: None


def stock_or_rescue(
    workload: Workload,
    stock: Thunk,
    rescue: Thunk,
    done: str = IN_PIECES,
    *,
    arguments: Sequence[Any] = (),
    is_step: bool = False,
) -> Any:
    """`stock()` if it fits. If it would not, or runs out of memory, `rescue()`.

    Args:
        done: what the log says that `rescue` did.
        arguments: those of the call, if the stock code might change one before it fails.
        is_step: set it for one step of other code. The errors of `rescue` then reach that code
            as they are, so that it can try something else.
    """
    with Attempts(workload.op, arguments) as attempts:
        if fits(workload.peak_bytes, workload.device):
            result = attempts.stock(stock)
            if result is not FAILED:
                return result
        if is_step:
            result = rescue()
            report(workload, attempts, done)
            return result
        return first_rescue(workload, attempts, [Rescue(rescue, done)], stock)


def first_rescue(
    workload: Workload, attempts: Attempts, rescues: Sequence[Rescue], stock: Thunk
) -> Any:
    """The result of the first that works, for a call that does not fit."""
    if attempts.has_stock_changed_arguments:
        return _give_up(workload, attempts, ["it has already changed an argument"], stock)
    reasons = []
    for rescue in rescues:
        if rescue.key not in attempts.errors:
            if reason := rescue.why_not():
                reasons.append(reason)
                continue
            result = attempts.ours(rescue.key, rescue.run)
            if result is not FAILED:
                report(workload, attempts, rescue.done)
                return result
        reasons.append(reason_of(attempts.errors[rescue.key]))
    return _give_up(workload, attempts, reasons, stock)


def report(workload: Workload, attempts: Attempts, done: str) -> None:
    """Logs a rescue that has worked."""
    error, peak = attempts.errors.get("stock"), workload.peak_bytes
    if error is not None:
        cause = "ran out of memory" if is_out_of_memory(error) else "overflowed INT_MAX"
    elif peak == math.inf:
        cause = "are past the stock code's limit"
    else:
        size = f"{peak / 1e9:,.1f} GB" if peak >= 1e9 else f"{math.ceil(peak / 1e6)} MB"
        cause = f"need about {size}, which is more than is free"
    detail = f"{workload.size} {cause}; {done}"
    record_repair(workload.op, detail, call_site(), error, boxes=workload.boxes, is_rescue=True)
    attempts.patch_call.was_left_to_stock = False


def _give_up(workload: Workload, attempts: Attempts, reasons: Sequence[str], stock: Thunk) -> Any:
    """Raises the last lack of memory, with a note. If there was none, the stock code is tried.

    So it is too if only an estimate has kept it from running, and trying cannot kill the job.
    """
    message = f"{workload.size} cannot be rescued: {'; '.join(dict.fromkeys(reasons))}"
    if workload.boxes:
        message += images.listed(images.find(workload.boxes))

    if not attempts.out_of_memory():
        name = attempts.usage.name
        log.warn_once((name, "no rescue"), f"{name} may run out of memory, and {message}")
        return attempts.stock(stock, is_last=True)

    if "stock" not in attempts.errors and is_safe_to_try(workload.peak_bytes, workload.device):
        result = attempts.stock(stock)
        if result is not FAILED:
            return result
        del attempts.errors["stock"]  # the rescue's error says more

    error = attempts.out_of_memory()
    assert error is not None
    add_note(error, message)
    try:
        raise error
    finally:
        del error  # or it would hold this frame in a cycle


def reason_of(error: Exception) -> str:
    """Why a plugin's code gave no result, as a clause."""
    if isinstance(error, Mismatch):
        return str(error)
    if is_out_of_memory(error):
        return "tritonsafe's attempt ran out of memory too"
    return f"the plugin's code raised {summary(error)}"

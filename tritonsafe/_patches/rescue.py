"""The stock code while it fits, and else another way to its result, which is logged."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import torch

from tritonsafe._dispatch import host_memory
from tritonsafe._dispatch import memory as headroom
from tritonsafe._errors import Mismatch, add_note, summary
from tritonsafe._patches.fallback import FAILED, Ladder, Way, write_counts
from tritonsafe._patches.usage import current_call
from tritonsafe._reporting import images, log
from tritonsafe._reporting.repairs import call_site, record_repair
from tritonsafe_kernels.errors import is_out_of_memory

IN_PIECES, OWN_CODE = "ran the stock code in pieces", "used tritonsafe's own code"

#: A call that needs less is tried without a look at the free memory.
_SMALL = 2**24


def has_room(need: float, device: torch.device) -> bool:
    return need < _SMALL or (need < math.inf and headroom.has_room(need, device))


class Load(NamedTuple):
    """One call, as a rescue weighs and reports it."""

    op: str
    #: Its size in words, such as "5,000 masks".
    size: str
    #: The stock code's peak in bytes, or `math.inf` if it would fail with any amount.
    need: float
    device: torch.device
    #: The objects in its fullest image, by which that image is named.
    boxes: float

    def run(self, stock: Way, rescue: Way, done: str, arguments: Sequence[Any] = ()) -> Any:
        """For code that has no fast tier. `done` says what `rescue` does."""
        with Ladder(current_call(self.op), arguments) as ladder:
            if has_room(self.need, self.device):
                writes = write_counts(arguments)
                if (result := ladder.attempt_stock(stock)) is not FAILED:
                    return result
                if writes != write_counts(arguments):
                    return self.refuse(ladder, ["it has already changed an argument"], stock)
            if (result := ladder.attempt("rescue", rescue)) is FAILED:
                return self.refuse(ladder, [reason_of(ladder.failures["rescue"])], stock)
            self.report(ladder.failures.get("stock"), done)
            return result

    def report(self, error: Exception | None, done: str) -> None:
        """`error` is the stock code's, if that was tried."""
        need = self.need
        if error is not None:
            cause = "ran out of memory" if is_out_of_memory(error) else "overflowed INT_MAX"
        elif need == math.inf:
            cause = "are past the stock code's limit"
        else:
            size = f"{need / 1e9:,.1f} GB" if need >= 1e9 else f"{math.ceil(need / 1e6)} MB"
            cause = f"need about {size}, which is more than is free"
        detail = f"{self.size} {cause}; {done}"
        record_repair(self.op, detail, call_site(), error, boxes=self.boxes, is_rescue=True)

    def refuse(self, ladder: Ladder, reasons: Sequence[str], stock: Way) -> Any:
        """Raises the last lack of memory, with a note. If there was none, stock is tried.

        So it is too if only an estimate has kept it from running, and trying cannot kill the job.
        """
        message = f"{self.size} cannot be rescued: {'; '.join(dict.fromkeys(reasons))}"
        if self.boxes:
            message += images.listed(images.find(self.boxes))
        is_safe = self.device.type != "cpu" or host_memory.has_room(self.need)
        if ladder.shortage() and "stock" not in ladder.failures and is_safe:
            if self.need < math.inf and (result := ladder.attempt_stock(stock)) is not FAILED:
                return result
            ladder.failures.pop("stock", None)  # the rescue's error says more
        if error := ladder.shortage():
            add_note(error, message)
            try:
                raise error
            finally:
                del error  # or it would hold this frame in a cycle
        name = ladder.call.usage.name
        log.warn_once((name, "no rescue"), f"{name} may run out of memory, and {message}")
        return ladder.attempt_stock(stock, may_fail=False)


def reason_of(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return str(error)
    if is_out_of_memory(error):
        return "tritonsafe's attempt ran out of memory too"
    return f"the plugin's code raised {summary(error)}"

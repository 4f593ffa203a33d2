"""Finishing one step's reduction, by giving zeros for the gradients that this rank lacks.

The zeros have a backward pass of their own. That suits torch's reducer, as its `reducer.cpp` shows:

- It counts a parameter as ready when its accumulator has run, in whichever pass. The engine runs
  each accumulator on its own stream, so the zeros are ordered for NCCL as real gradients are.
- It sends its buckets in one order on every rank, each through the communication hook if there is
  one. So the zeros go in before the program's pass, or a bucket could wait behind a collective of
  SyncBatchNorm's that the other ranks reach after it. `find_unused_parameters` does the same.
- The pass that readies the last bucket waits for them all, on its caller's stream.
"""

from __future__ import annotations

import sys
import traceback
from typing import Iterable

import torch
from torch import Tensor

from tritonsafe._data import suspects
from tritonsafe._ddp.store import RankStore
from tritonsafe._errors import RequestedError, add_note
from tritonsafe._reporting.repairs import record_repair
from tritonsafe_kernels.errors import ignoring


def give(missing: dict[str, Tensor], store: RankStore, step: int) -> list[str]:
    """Run a pass of zeros for the `missing` parameters. Returns those that had no `grad` before."""
    unused = [name for name, x in missing.items() if x.grad is None]
    # Before the last bucket goes, so that whoever has the result can read this.
    store.post(f"unused{step % 2}", [step, unused])
    roots = tuple(missing.values())
    zeros = tuple(map(torch.zeros_like, roots))
    run_engine = torch.autograd.Variable._execution_engine.run_backward  # which has no hook
    try:
        run_engine(roots, zeros, False, False, (), allow_unreachable=True, accumulate_grad=True)
    except RuntimeError as error:  # a collective has failed, so the step cannot go on
        add_note(error, "this came while zeros were given for a batch with no objects.")
        raise
    return unused


def restore(unused: dict[str, Tensor], store: RankStore, step: int) -> None:
    """After the reduction, set a gradient that no rank had to None again, or AdamW would use it."""
    for device in {x.device for x in unused.values()}:
        torch.zeros((), device=device).item()  # on a GPU the reduction is only queued
    names = set(unused)
    for rank in range(store.size):
        own_step, own = store.read(f"unused{step % 2}", rank) or (None, ())
        names.intersection_update(own if own_step == step else ())
        if not names:
            return
    for name in names:
        unused[name].grad = None


def refuse_late_gradient(name: str, gradient: Tensor | None) -> None:
    """A hook for a parameter that has had its zeros."""
    if gradient is not None and gradient.count_nonzero():
        raise RequestedError(
            f"tritonsafe: a batch with no objects did not use {layers([name])}, so its reduction "
            "was finished with zeros. A second backward pass has now brought a gradient, which the "
            "other ranks would never see. Add the losses up before one backward pass, or set "
            "TRITONSAFE_DISABLE=DistributedDataParallel._ddp_init_helper."
        )


def report(missing: Iterable[str], names_batch: bool) -> None:
    named = []
    with ignoring(Exception):  # a name is not worth a run
        named = [x.as_image() for x in suspects.of_this_step()] if names_batch else []
    detail = (
        f"this rank's batch did not use {layers(missing)}, which would have left the other ranks "
        "waiting; finished the reduction as find_unused_parameters=True does"
    )
    record_repair("reduction", detail, _callers_line(), named=named)


def layers(parameters: Iterable[str]) -> str:
    """The first few of the modules that have those parameters."""
    found = list(dict.fromkeys(name.rpartition(".")[0] or name for name in parameters))
    return ", ".join(found[:5]) + (f" and {len(found) - 5} more" if len(found) > 5 else "")


def _callers_line() -> tuple[str, int]:
    """The file and line of the program's call of `backward`."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not str(frame.f_globals.get("__name__")).startswith(("torch.", "tritonsafe")):
            return frame.f_code.co_filename, line
    return "<unknown>", 0

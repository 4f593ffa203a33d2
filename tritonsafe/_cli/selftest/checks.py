"""The checks that need no framework: torch's ties, a rescue, and each op beside torch."""

from __future__ import annotations

import contextlib
import time
from functools import partial
from typing import Callable, Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonsafe import _settings
from tritonsafe._dispatch import availability, memory
from tritonsafe._dispatch import ties as torchs_ties
from tritonsafe._dispatch.registry import Case, Op
from tritonsafe._dispatch.verification import difference
from tritonsafe._errors import summary
from tritonsafe._ops.table import OPS
from tritonsafe._patches.pieces.in_pieces import in_pieces
from tritonsafe._reporting import log, repairs
from tritonsafe_kernels.errors import is_out_of_memory

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"

OUT_OF_TIME = "out of time. Triton keeps what it has compiled, so a second run gets further."

#: The rescue's distances take 512 MiB, and torch is allowed half of that.
_POINTS, _CENTRES, _ROOM = 2**13, 2**14, 2**28


class Check(NamedTuple):
    #: One of the values of `--only`.
    group: str
    #: What is checked, such as an op and a backend.
    subject: str
    outcome: str
    #: Why it failed or was skipped.
    detail: str = ""
    seconds: float = 0.0


class Skipped(Exception):
    """The check cannot be made here."""


def _run(group: str, subject: str, find_fault: Callable[[], str | None], case: str = "") -> Check:
    start = time.perf_counter()
    try:
        with log.muted(), np.errstate(all="ignore"):  # the interpreter computes in NumPy
            fault = find_fault()
        outcome, detail = (FAILED, fault) if fault else (PASSED, "")
    except Skipped as reason:
        outcome, detail = SKIPPED, str(reason)
    except Exception as error:
        outcome, detail = _outcome_of(error)
    detail = f"{case}: {detail}" if case and detail else detail
    return Check(group, subject, outcome, detail, round(time.perf_counter() - start, 3))


def _outcome_of(error: Exception) -> tuple[str, str]:
    return (SKIPPED, "out of memory") if is_out_of_memory(error) else (FAILED, summary(error))


def ties(device: torch.device) -> Check:
    """The fused assigners ask for a k of 1 to 15."""

    def find_fault() -> str | None:
        for k in range(1, 16):
            if reason := torchs_ties.problem(device, k):
                if torch.version.hip:
                    raise Skipped(reason)
                return f"target assignment is not fused, because {reason}"
        return None

    return _run("ties", "torch's ties", find_fault)


@contextlib.contextmanager
def _capped(device: torch.device, room: int) -> Iterator[None]:
    """Within this, torch may take `room` bytes more than it has."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    cap = (torch.cuda.memory_reserved(device) + room) / total
    torch.cuda.set_per_process_memory_fraction(min(cap, share), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(share, device)


def rescue(device: torch.device) -> Check:
    """A function whose need is not estimated meets the allocator's own error, and is rescued."""

    def nearest(points: Tensor, centres: Tensor) -> Tensor:
        """From `(N,)` and `(M,)`, through an `(N, M)` matrix, to `(N,)`."""
        return (points[:, None] - centres).abs_().amin(1)

    def find_fault() -> str | None:
        if _settings.current.disable is True or _settings.current.on_repair == "raise":
            raise Skipped("TRITONSAFE_DISABLE or TRITONSAFE_ON_REPAIR forbids a rescue")
        points = torch.arange(_POINTS, device=device) * 1.75
        centres = torch.arange(_CENTRES, device=device) * 3.0
        expected = nearest(points, centres)
        with _capped(device, _ROOM):
            knows_cap = hasattr(torch.cuda, "get_per_process_memory_fraction")
            if knows_cap and memory.fits(2 * _ROOM, device):
                return "memory beyond torch's share is taken to be free"
            try:
                found = in_pieces("points")(nearest)(points, centres)
            except RuntimeError as error:
                return f"it was not rescued: {summary(error)}"
        was_rescued = any(site["op"] == "nearest" for site in repairs.repairs())
        repairs.forget()  # or the totals at exit would follow the verdict
        if not was_rescued:
            raise Skipped("this allocator does not keep to a cap, so it did not run out of memory")
        return difference(found, expected)

    return _run("rescue", "rescue from out of memory", find_fault)


def ops(device: torch.device, quick: bool, deadline: float) -> Iterator[list[Check]]:
    """The cases of each op and backend. Those that training uses most go first."""
    full_size = device.type == "cuda" and not (quick or availability.is_interpreted())
    for op in sorted(OPS.values(), key=lambda op: op.is_public and op.name != "match_boxes"):
        yield list(_cases(op, "torch", device, full_size, deadline))
        if not availability.problem(device, op.oldest_triton):
            yield list(_cases(op, "triton", device, full_size, deadline))


def _cases(
    op: Op, backend: str, device: torch.device, full_size: bool, deadline: float
) -> Iterator[Check]:
    def find_fault(case: Case) -> str | None:
        return difference(case.ours(backend=backend), case.stock())

    subject = f"{op.name}/{backend}"
    try:
        for case in op.cases(device, full_size):
            if time.monotonic() > deadline:
                yield Check("kernels", subject, SKIPPED, OUT_OF_TIME)
                return
            check = _run("kernels", subject, partial(find_fault, case), case.name)
            if backend == "triton" and (crash := availability.compiler_crashes.get(device)):
                yield check._replace(detail=f"no kernel runs here, because {crash}")
                return
            yield check
    except Exception as error:
        outcome, detail = _outcome_of(error)
        yield Check("kernels", subject, outcome, f"making the remaining inputs: {detail}")

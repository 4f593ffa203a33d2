"""`tritonsafe selftest`."""

from __future__ import annotations

import argparse
import collections
import os
import platform
import sys
import time
from typing import Iterator

import numpy as np
import torch

from tritonsafe._dispatch import availability
from tritonsafe._dispatch.registry import Op
from tritonsafe._dispatch.verification import difference
from tritonsafe._errors import summary
from tritonsafe._ops.table import OPS
from tritonsafe._reporting import log
from tritonsafe._status import default_device, versions
from tritonsafe_kernels.errors import is_out_of_memory


def _device(parser: argparse.ArgumentParser, text: str | None) -> torch.device:
    try:
        return default_device() if text is None else torch.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {text} cannot be used: {summary(error)}")


def _outcomes(op: Op, device: torch.device, backend: str) -> Iterator[tuple[str, str]]:
    """For each case: passed, skipped or FAILED, and the reason for either of those."""
    full_size = device.type == "cuda" and not availability.is_interpreted()
    try:
        for case in op.cases(device, full_size):
            try:
                with log.muted(), np.errstate(all="ignore"):  # the interpreter computes in NumPy
                    fault = difference(case.ours(backend=backend), case.stock())
                yield ("FAILED", f"{case.name}: {fault}") if fault else ("passed", "")
            except Exception as error:
                yield _outcome_of(error, case.name)
    except Exception as error:
        yield _outcome_of(error, "making the remaining inputs")


def _outcome_of(error: Exception, name: str) -> tuple[str, str]:
    if is_out_of_memory(error):
        return "skipped", f"{name}: out of memory"
    return "FAILED", f"{name}: {summary(error)}"


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "--device", help="such as cpu or cuda:1; by default the GPU, if there is one"
    )
    device = _device(parser, parser.parse_args(argv).device)
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"

    print(", ".join(f"{name} {version or 'absent'}" for name, version in versions().items()))
    print(platform.platform())
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        print(f"{device}: {gpu.name}, capability {gpu.major}.{gpu.minor}, {toolkit}")
    problems = {name: availability.problem(device, op.oldest_triton) for name, op in OPS.items()}
    for problem in dict.fromkeys(filter(None, problems.values())):
        ops = [name for name in OPS if problems[name] == problem]
        which = "" if len(ops) == len(OPS) else f" for {', '.join(ops)}"
        print(f"{device}: only the torch paths are checked{which}. {problem}.")
    if availability.is_interpreted() and not all(problems.values()):
        print(f"{device}: the kernels run in Triton's interpreter, which says nothing about a GPU.")

    totals: collections.Counter[str] = collections.Counter()
    for name, op in OPS.items():
        for backend in ["torch"] if problems[name] else ["torch", "triton"]:
            start = time.perf_counter()
            outcomes = list(_outcomes(op, device, backend))
            counts = collections.Counter(outcome for outcome, _ in outcomes)
            verdict = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
            print(f"  {name:<14} {backend:<7} {verdict:<20} {time.perf_counter() - start:5.1f} s")
            print(
                "".join(f"    {what} {why}\n" for what, why in outcomes if why), end="", flush=True
            )
            totals += counts
    if totals["FAILED"]:
        print(f"{totals['FAILED']} checks FAILED. Please report all of the above.")
    elif totals["skipped"]:
        print(
            f"{totals['skipped']} checks were skipped for lack of memory. None of the rest failed."
        )
    else:
        print("All passed.")
    return int(totals["FAILED"] > 0 or not totals["passed"])

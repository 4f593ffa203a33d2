"""`tritonsafe selftest`."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import time

import torch

from tritonsafe._cli import selftest_cases
from tritonsafe._dispatch import availability
from tritonsafe._dispatch.verification import difference
from tritonsafe._errors import summary
from tritonsafe._ops.table import OPS
from tritonsafe._reporting import log
from tritonsafe._status import default_device, versions
from tritonsafe_kernels.memory import is_out_of_memory


def _device(parser: argparse.ArgumentParser, text: str | None) -> torch.device:
    try:
        return default_device() if text is None else torch.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {text} cannot be used: {summary(error)}")


def _fault(case: selftest_cases.Case, backend: str) -> str | None:
    try:
        with log.muted():
            return difference(case.ours(backend), case.stock())
    except Exception as error:
        if case.is_large and is_out_of_memory(error):
            print(f"  skipped {case.op} {case.name}: out of memory")
            return None
        return summary(error)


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

    failures = 0
    for op in OPS:
        for backend in ["torch"] if problems[op] else ["torch", "triton"]:
            start, count, faults = time.perf_counter(), 0, []
            for case in selftest_cases.cases(op, device):
                count += 1
                if fault := _fault(case, backend):
                    faults.append(f"    {case.name}: {fault}")
            verdict = f"{len(faults)} of {count} FAILED" if faults else f"{count} passed"
            seconds = time.perf_counter() - start
            print(
                f"  {op:<14} {backend:<7} {verdict:<16} {seconds:5.1f} s",
                *faults,
                sep="\n",
                flush=True,
            )
            failures += len(faults)
    print(
        f"{failures} checks FAILED. Please report all of the above." if failures else "All passed."
    )
    return int(failures > 0)

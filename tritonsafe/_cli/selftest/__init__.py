"""`tritonsafe selftest`: running the checks within the time allowed, and reporting them."""

from __future__ import annotations

import argparse
import collections
import contextlib
import datetime
import json
import os
import platform
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Iterator

import torch

from tritonsafe._cli.selftest import assigners, checks
from tritonsafe._cli.selftest.checks import FAILED, PASSED, SKIPPED, Check
from tritonsafe._cli.survey import recorded_version
from tritonsafe._dispatch import availability
from tritonsafe._errors import summary
from tritonsafe._ops.table import OPS
from tritonsafe._status import default_device, versions

#: Of `--json`.
VERSION = 1

_GROUPS = ("ties", "rescue", "kernels", "assigners")

#: With torch's import and the last check that is begun, the command stays under two minutes.
_SECONDS = 100

#: Each holds a framework, and a context on the GPU.
_FRAMEWORKS_AT_ONCE = 2


def _arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.add_argument(
        "--device", help="such as cpu or cuda:1; by default the GPU, if there is one"
    )
    parser.add_argument("--json", action="store_true", help="print the result for a bug report")
    parser.add_argument("--only", nargs="+", choices=_GROUPS, default=_GROUPS, help="some checks")
    parser.add_argument("--quick", action="store_true", help="give the ops only small inputs")
    parser.add_argument(
        "--seconds", type=float, default=_SECONDS, help="begin no check after this long"
    )
    arguments = parser.parse_args(argv)
    if not 0 < arguments.seconds <= 10**6:
        parser.error(f"--seconds must be above 0 and at most 1000000, got {arguments.seconds}")
    name = arguments.device
    try:
        arguments.device = default_device() if name is None else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {name} cannot be used: {summary(error)}")
    return arguments


def _hardware(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {"device": str(device), "system": platform.platform(), "gpu": None}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        found["gpu"] = {
            "name": gpu.name,
            "capability": f"{gpu.major}.{gpu.minor}",
            "memory_bytes": gpu.total_memory,
            "toolkit": f"ROCm {torch.version.hip}"
            if torch.version.hip
            else f"CUDA {torch.version.cuda}",
        }
    return found


def _notes(device: torch.device) -> list[str]:
    """What cannot be checked here."""
    notes = []
    problems = {name: availability.problem(device, op.oldest_triton) for name, op in OPS.items()}
    for problem in dict.fromkeys(filter(None, problems.values())):
        ops = [name for name in OPS if problems[name] == problem]
        which = "" if len(ops) == len(OPS) else f" for {', '.join(ops)}"
        notes.append(f"only the torch paths are checked{which}. {problem}.")
    if availability.is_interpreted() and not all(problems.values()):
        notes.append("the kernels run in Triton's interpreter, which says nothing about a GPU.")
    if device.type != "cuda":
        notes.append("ties, fused assigners and the rescue are checked only on a GPU.")
    return notes


def _print_heading(result: dict[str, Any]) -> None:
    hardware = result["hardware"]
    print(", ".join(f"{name} {x or 'absent'}" for name, x in result["versions"].items()))
    print(hardware["system"])
    if gpu := hardware["gpu"]:
        facts = f"capability {gpu['capability']}, {gpu['memory_bytes'] / 1e9:.0f} GB"
        print(f"{hardware['device']}: {gpu['name']}, {facts}, {gpu['toolkit']}")
    for note in result["notes"]:
        print(f"{hardware['device']}: {note}")


def _rows(arguments: argparse.Namespace, frameworks: list[str]) -> Iterator[list[Check]]:
    """The checks of each line of the report. Frameworks are tried meanwhile, in other processes."""
    device, groups = arguments.device, arguments.only
    deadline = time.monotonic() + arguments.seconds
    if device.type == "cuda" and "ties" in groups:
        yield [checks.ties(device)]
    if device.type == "cuda" and "rescue" in groups:
        yield [checks.rescue(device)]
    with ThreadPoolExecutor(_FRAMEWORKS_AT_ONCE) as pool:
        tried = frameworks if device.type == "cuda" and "assigners" in groups else []
        pending = [pool.submit(assigners.check, name, device, deadline) for name in tried]
        try:
            if "kernels" in groups:
                yield from checks.ops(device, arguments.quick, deadline)
            for future in pending:
                yield from ([check] for check in future.result())
        finally:
            for future in pending:
                future.cancel()


def _print_row(row: list[Check]) -> None:
    counts = collections.Counter(check.outcome for check in row)
    tally = ", ".join(f"{n} {x.upper() if x == FAILED else x}" for x, n in counts.items())
    seconds = sum(check.seconds for check in row)
    print(f"  {row[0].subject:<30} {tally:<20} {seconds:5.1f} s")
    for detail in dict.fromkeys(check.detail for check in row if check.detail):
        print(f"    {detail}")
    sys.stdout.flush()


def _verdict(counts: collections.Counter[str]) -> str:
    if counts[FAILED]:
        number = "1 check" if counts[FAILED] == 1 else f"{counts[FAILED]} checks"
        return (
            f"{number} FAILED. Please report it, with the output of `tritonsafe selftest --json`."
        )
    if not counts[PASSED]:
        return "Nothing could be checked."
    if counts[SKIPPED]:
        return f"None failed, and {counts[SKIPPED]} skipped, for the reasons above."
    return "All passed."


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    arguments = _arguments(parser, argv)
    device = arguments.device
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    frameworks = assigners.installed()
    releases = {
        name: recorded_version(name) or availability.version_of(name) for name in frameworks
    }
    result: dict[str, Any] = {
        "version": VERSION,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "hardware": _hardware(device),
        "versions": {**versions(), **releases},
        "notes": _notes(device),
    }
    done: list[Check] = []
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        _print_heading(result)
        for row in _rows(arguments, frameworks):
            _print_row(row)
            done += row
        counts = collections.Counter(check.outcome for check in done)
        print(_verdict(counts))
    has_passed = counts[PASSED] > 0 and not counts[FAILED]
    if arguments.json:
        result.update(passed=has_passed, checks=[check._asdict() for check in done])
        print(json.dumps(result, indent=1))
    return 0 if has_passed else 1

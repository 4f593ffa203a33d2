"""Sets torch's profiler beside `tests/support/gpu_costs.py`, from which the docs have their counts.

    python tools/gpu/profile_launches.py OUTPUT

For the first of each kind of bench case, it counts the launches and host syncs of stock and of ours
in both ways. A launch is a kernel, a copy or a fill. The JSON is saved after each case.
"""

from __future__ import annotations

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any, Callable
from unittest import mock

import torch
import triton
from torch.profiler import profile

from support import gpu_costs, simulated_gpu
from tritonsafe_bench import cases
from tritonsafe_bench.contest import Case

VERSION = 1

GROUPS = "assigners", "detr", "plugins"


def counted(run: Callable[[], Any]) -> dict[str, int]:
    launches: list[None] = []

    def launch(*args: Any, stock: Any = triton.JITFunction.run, **options: Any) -> Any:
        if not options["warmup"]:  # the simulated GPU only compiles here, and counts its own
            launches.append(None)
        return stock(*args, **options)

    with mock.patch.object(triton.JITFunction, "run", launch), gpu_costs.counting() as costs:
        run()
    return {"launches": costs.launches + len(launches), "syncs": costs.syncs + costs.uploads}


def profiled(run: Callable[[], Any]) -> dict[str, int]:
    """torch's ops wait for their stream. The wait for the whole device is this function's own."""
    torch.cuda.synchronize()
    with profile() as profiler:
        run()
        torch.cuda.synchronize()
    events = profiler.events()
    launches = sum(event.device_type.name == "CUDA" for event in events)
    if not (launches or simulated_gpu.started):
        raise RuntimeError("the profiler saw nothing on the GPU")
    return {"launches": launches, "syncs": sum(x.name == "cudaStreamSynchronize" for x in events)}


def first_of_each_kind(device: torch.device) -> list[Case]:
    """A rehearsal has only the first of each group."""
    found: dict[str, Case] = {}
    for case in cases.chosen(GROUPS, device, quick=bool(simulated_gpu.started)):
        found.setdefault(case.name.partition(",")[0], case)
    return list(found.values())


def compare(case: Case) -> dict[str, Any]:
    try:
        contenders = case.build().contenders
    except ModuleNotFoundError as error:
        return {"skipped": str(error)}
    found = {}
    for contender in contenders:
        contender.prepare()
        contender.run()  # the probes, and each kernel's first use
        run = contender.run
        found[contender.name] = {"counted": counted(run), "profiled": profiled(run)}
    return found


def main(output: Path) -> int:
    os.environ["TRITONSAFE_FAST"] = "always"  # each of our contenders reads the settings anew
    device, rows = torch.device("cuda", 0), []
    results = {"version": VERSION, "gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    for case in first_of_each_kind(device):
        try:
            row = compare(case)
        except Exception:
            row = {"failed": traceback.format_exc()}
        print(case.name, json.dumps(row))
        rows.append({"case": case.name, **row})
        output.write_text(json.dumps({**results, "cases": rows}, indent=1), encoding="utf-8")
    return int(any("failed" in row for row in rows) or all("skipped" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

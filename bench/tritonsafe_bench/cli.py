"""`tritonsafe bench`."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import importlib.util
import json
import logging
import os
import shutil
import sys
import time
import warnings
from pathlib import Path
from typing import Any, Iterator

import torch

import tritonsafe
from tritonsafe_bench import cases, machine, table
from tritonsafe_bench.contest import OURS, TORCH_PATH, Case
from tritonsafe_bench.jobs import data_sets
from tritonsafe_bench.jobs import measure as jobs
from tritonsafe_bench.measure import measure

#: Of the results file.
VERSION = 1

#: On a GPU no op's case is started after this, so that the run ends within eight minutes.
_GPU_SECONDS = 7 * 60


def _choose_jobs(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[jobs.Job]:
    if jobs.OP not in (arguments.op or ()):
        if arguments.data or arguments.images is not None:
            parser.error("--data and --images are for --op jobs")
        return []
    if arguments.images is not None and arguments.images < 1:
        parser.error(f"--images must be 1 or more, got {arguments.images}")
    try:
        return jobs.chosen(arguments.device, arguments.quick, arguments.data, arguments.images)
    except (data_sets.BadDataSet, ImportError) as error:  # images are read with Pillow
        parser.error(f"--data: {error}")


def _arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    ops = [jobs.OP, *cases.op_names()]
    parser.add_argument(
        "--quick", action="store_true", help="a few cases in under 30 seconds, or tiny jobs"
    )
    parser.add_argument(
        "--op",
        nargs="+",
        action="extend",
        choices=ops,
        metavar="OP",
        help=f"some of: {', '.join(ops)}; by default all but jobs",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="YAML",
        help="for jobs: a YOLO data set with polygons, in place of the generated ones",
    )
    parser.add_argument(
        "--images",
        type=int,
        metavar="N",
        help="for jobs: train on so many images, and validate on a quarter as many",
    )
    parser.add_argument(
        "--device", help="such as cpu or cuda:1; by default the GPU, if there is one"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="for results.json and the plots; by default a new one here",
    )
    arguments = parser.parse_args(argv)
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        parser.error("TRITON_INTERPRET is set, and the interpreter's time is not a kernel's speed")
    name = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        arguments.device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {name} cannot be used: {str(error).splitlines()[0]}")
    if arguments.device.type not in ("cpu", "cuda"):
        parser.error(f"--device must be cpu or a cuda device, got {name}")
    arguments.jobs = _choose_jobs(parser, arguments)
    folder = arguments.output = arguments.output or Path(
        time.strftime("tritonsafe-bench-%Y%m%d-%H%M%S")
    )
    if (folder / "results.json").exists():
        parser.error(f"--output {folder} already holds results; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _save({}, folder).unlink()
    except OSError as error:
        parser.error(f"--output {folder} cannot be written: {error}")
    return arguments


def _save(results: dict[str, Any], folder: Path) -> Path:
    partial = folder / "results.json.tmp"
    partial.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    return partial.replace(folder / "results.json")


def _progress(done: int, total: int, case: Case | jobs.Job | None) -> None:
    if sys.stderr.isatty():
        filled, width = 24 * done // total, shutil.get_terminal_size().columns - 1
        text = f"[{'#' * filled:<24}] {done}/{total} {case.op}: {case.name}" if case else ""
        print(f"\r{text[:width]:<{width}}\r", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Without the peers' warnings, or ours about labels, which would break up the table."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "labels may be faulty" not in record.getMessage()

    logging.getLogger("tritonsafe").addFilter(is_wanted)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.getLogger("tritonsafe").removeFilter(is_wanted)


def _run(
    chosen: list[Case | jobs.Job], arguments: argparse.Namespace, results: dict[str, Any]
) -> None:
    device, start = arguments.device, time.monotonic()
    budget = 0.3 if arguments.quick else 1.0 if device.type == "cuda" else 3.0
    for done, case in enumerate(chosen):
        _progress(done, len(chosen), case)
        if isinstance(case, jobs.Job):
            entry = jobs.measure(case, device)
        elif device.type == "cuda" and time.monotonic() - start > _GPU_SECONDS:
            skipped = f"out of time; run it with --op {case.op}"
            entry = {"op": case.op, "case": case.name, "contenders": [], "skipped": skipped}
        else:
            entry = measure(
                case, device, budget, results["copy_bytes_per_s"], results["host_bytes_per_s"]
            )
        results["cases"].append(entry)
        results["complete"] = done + 1 == len(chosen) and "device_lost" not in entry
        _save(results, arguments.output)
        _progress(done, len(chosen), None)
        print("\n".join(table.lines(entry)), flush=True)
        if "device_lost" in entry:
            print("Nothing more can run on the GPU in this process, so the bench stops here.")
            return


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    arguments = _arguments(parser, argv)
    device, folder = arguments.device, arguments.output
    if device.type == "cuda":
        torch.cuda.set_device(device)
    status = tritonsafe.status()
    results = {
        "version": VERSION,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "hardware": machine.describe(device),
        "versions": {**status["versions"], **cases.framework_versions()},
        "settings": {
            name: status["settings"][name] for name in ("backend", "scratch_mb", "verify")
        },
        "copy_bytes_per_s": machine.copy_bandwidth(device),
        "host_bytes_per_s": machine.host_bandwidth(device),
        "quick": arguments.quick,
        "complete": False,
        "cases": [],
    }
    print(table.heading(results))
    for op, candidates in status["ops"].items() if device.type == "cuda" else ():
        if problem := candidates[0]["problem"]:
            print(f"{op} has no kernel here: {problem}")
    of_ops = cases.chosen(arguments.op, device, arguments.quick)
    if of_ops:
        print(
            f"A copy moves {results['copy_bytes_per_s'] / 1e9:.0f} GB/s. Spread is interquartile."
        )
        print(table.HEADER)
    try:
        with _quietly():
            _run([*of_ops, *arguments.jobs], arguments, results)
    except KeyboardInterrupt:
        print("\nInterrupted.")

    print(f"\nSaved {_save(results, folder)}")
    if importlib.util.find_spec("matplotlib") is None:
        print("For plots, install matplotlib, which the bench extra has.")
    else:
        from tritonsafe_bench import plots

        print(f"Saved {len(plots.save(results, folder))} plots in {folder}")
    rows = [row for entry in results["cases"] for row in entry["contenders"]]
    ours = [row["outcome"] for row in rows if row["name"] in (OURS, TORCH_PATH)]
    if {"wrong", "crashed"} & set(ours) or any(
        "device_lost" in entry for entry in results["cases"]
    ):
        return 1
    return 0 if results["complete"] else 130

"""Runs all the checks that need a GPU, with no network. docs/contributing.md describes the stages.

    python tools/check_gpu.py --pack wheels       # first, on a machine that has a network
    python tools/check_gpu.py --wheels wheels     # every stage
    python tools/check_gpu.py --wheels wheels bench profile
    python tools/check_gpu.py --rehearse          # on the tests' simulated GPU

It imports only the standard library, since it is what installs tritonsafe.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TESTS, PROGRAMS = ROOT / "tests", ROOT / "tools" / "gpu"

#: Of each stage's summary.json.
VERSION = 1

#: A step that is out of time is interrupted, and then has this long to save what it has.
GRACE_SECONDS = 8

#: A rehearsal's steps may take this many times as long, since the simulated GPU is slow.
REHEARSAL_SLOWDOWN = 10

#: What a machine with torch, Triton, torchvision, transformers, OpenCV and pytest still lacks.
PACKED = """
    imagesize dill ultralytics==8.4.190 ultralytics-thop polars polars-runtime-32
    torchmetrics==1.9.0 lightning-utilities pycocotools
"""

FIRST_GROUPS = "assigners", "training", "detr"
OTHER_GROUPS = """
    plugins match_boxes mask_iou encode_masks mask_losses rotated_nms nonzero masked_select
    mask_to_rle box_pairs top_pairs best_pairs stack pack collate index index_put_ gather
    index_select reshape small evaluation rcnn_masks polygons hooks
"""


class Step(NamedTuple):
    name: str
    #: The arguments of `python`, which runs in the stage's folder.
    arguments: list[str]
    #: A stage's steps, with their grace, add up to less than nine minutes.
    seconds: float
    #: The program that starts that `python`, with its options.
    under: tuple[str, ...] = ()
    #: The file that takes its stdout, in place of the log.
    output: str | None = None


def stages(is_rehearsal: bool) -> dict[str, list[Step]]:
    """The most valuable first. A rehearsal has fewer and smaller inputs."""
    quick = ["--quick"] if is_rehearsal else []
    gpu = ["--compiled", "--require=gpu"] if is_rehearsal else ["--require=cuda,triton"]
    selftest = ["-m", "tritonsafe", "selftest", "--device", "cuda", "--json"]

    def pytest(name: str, path: str, seconds: float, *options: str) -> Step:
        plain = "-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={name}.xml"
        return Step(name, ["-m", "pytest", str(TESTS / path), *plain, *gpu, *options], seconds)

    def bench(name: str, groups: list[str], seconds: float) -> Step:
        options = "--device", "cuda", "--output", name, "--op", *groups
        return Step(name, ["-m", "tritonsafe", "bench", *quick, *options], seconds)

    def sanitizer(tool: str, seconds: float, *options: str) -> Step:
        under = "compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *options
        under += "--target-processes", "application-only"  # and not Triton's compilers
        kernels = "--only", "kernels", "--quick", "--seconds", str(seconds - 30)
        return Step(tool, [*selftest, *kernels], seconds, under, f"{tool}.txt")

    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"
    profile = str(PROGRAMS / "profile_launches.py")
    return {
        "tests": [
            Step("selftest", [*selftest, *quick], 120, output="selftest.json"),
            pytest("gpu", "test_gpu.py", 120, "-m", "not slow" if is_rehearsal else ""),
            pytest("jobs", "plugins/common/test_trials.py", 130, "-k", "verdict or every_step"),
            pytest("ops", "ops", 120, "-m", "not slow"),
        ],
        "bench": [bench(group, [group], 165) for group in FIRST_GROUPS],
        "jobs": [bench("jobs", ["jobs"], 525)],
        "profile": [Step("launches", [profile, "counts.json"], 500)],
        "sanitizer": [
            sanitizer("memcheck", 280),
            # torch's own kernels are not under test, and are slow under this tool.
            sanitizer("racecheck", 220, "--kernel-name", r"regex=^\w+_kernel$"),
        ],
        "ops": [bench("ops", OTHER_GROUPS.split(), 500)],
        "ddp": [
            Step("ddp", [*torchrun, "2" if is_rehearsal else "gpu", str(PROGRAMS / "ddp.py")], 300)
        ],
    }


def environment(step: Step, is_rehearsal: bool) -> dict[str, str]:
    """With default settings, whatever this shell has."""
    own = ("TRITONSAFE_", "TRITON_INTERPRET", "PYTEST_", "TEST_")
    found = {name: x for name, x in os.environ.items() if not name.startswith(own)}
    paths = [str(TESTS), str(TESTS / "support" / "site"), found.get("PYTHONPATH", "")]
    found.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), PYTHONUNBUFFERED="1")
    found.update(YOLO_OFFLINE="1", HF_HUB_OFFLINE="1")
    if step.under:  # torch's large blocks would hide an access past a tensor's end
        found["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    if is_rehearsal and "pytest" not in step.arguments:  # which has `--compiled`
        found["TEST_GPU"] = "sm_90"
    return found


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends it and all that it has started."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_step(step: Step, folder: Path, is_rehearsal: bool) -> str:
    """Its outcome: "passed", or what became of it instead."""
    under = () if is_rehearsal else step.under
    if under and not shutil.which(under[0]):
        return f"not run: {under[0]} is not on the PATH"
    command = [*under, sys.executable, *step.arguments]
    with open(folder / "log.txt", "ab", buffering=0) as log, contextlib.ExitStack() as stack:
        log.write(f"\n== {step.name}: {' '.join(command)}\n".encode())
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment(step, is_rehearsal),
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(open(folder / step.output, "wb")) if step.output else log,
            stderr=log,
            start_new_session=True,
        )
        stack.callback(stop, process)
        try:
            status = process.wait(step.seconds * (REHEARSAL_SLOWDOWN if is_rehearsal else 1))
        except subprocess.TimeoutExpired:
            return "out of time"
    return f"failed with status {status}" if status else "passed"


def run_stage(steps: list[Step], folder: Path, is_rehearsal: bool) -> bool:
    """Whether all its steps passed. The summary is saved before and after each."""
    rows = [{"name": step.name, "outcome": "not run", "seconds": 0.0} for step in steps]
    summary: dict[str, Any] = {"version": VERSION, "rehearsal": is_rehearsal, "steps": rows}

    def save() -> None:
        partial = folder / "summary.json.tmp"
        partial.write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")
        partial.replace(folder / "summary.json")

    folder.mkdir(parents=True)
    for step, row in zip(steps, rows):
        row["outcome"], start = "begun", time.monotonic()
        save()
        row["outcome"] = run_step(step, folder, is_rehearsal)
        row["seconds"] = round(time.monotonic() - start, 1)
        save()
        print(f"{folder.name}/{step.name}: {row['outcome']} in {row['seconds']} s", flush=True)
    return all(row["outcome"] == "passed" for row in rows)


def pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]).returncode:
        sys.exit(f"check_gpu.py: error: pip {arguments[0]} failed")


def pack(folder: Path) -> None:
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    pip("download", "--no-deps", "--only-binary=:all:", "--dest", folder, *PACKED.split())


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help=f"some of: {', '.join(stages(False))}")
    parser.add_argument("--pack", type=Path, metavar="FOLDER", help="only fill it with wheels")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="install these first")
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    parser.add_argument("--rehearse", action="store_true", help="its times mean nothing")
    arguments = parser.parse_args(argv)
    if arguments.pack:
        pack(arguments.pack)
        return 0
    every = stages(arguments.rehearse)
    chosen = {name: arguments.output.resolve() / name for name in arguments.stages or every}
    for name, folder in chosen.items():
        if name not in every:
            parser.error(f"there is no stage {name!r}; there are: {', '.join(every)}")
        if folder.exists():
            parser.error(f"{folder} already holds results; choose another --output")
    if arguments.wheels:
        if not (wheels := sorted(arguments.wheels.glob("*.whl"))):
            parser.error(f"{arguments.wheels} has no wheels; fill it with --pack")
        # Not with --target, where Python would not run tritonsafe.pth.
        pip("install", "--no-index", "--no-deps", "--no-compile", "--force-reinstall", *wheels)
    passed = [run_stage(every[name], x, arguments.rehearse) for name, x in chosen.items()]
    print(f"{sum(passed)} of {len(passed)} stages passed. The results are in {arguments.output}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running step is stopped
    sys.exit(main(sys.argv[1:]))

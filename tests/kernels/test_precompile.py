"""No Triton ends the process, whatever the GPU. Each test is a fresh process on a simulated one."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import features, processes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("linux", "dispatch_modes", "match_kernel", "gcc"),
]
has_a_worker = pytest.mark.needs("every_kernel")

MATCHING = """
    import torch, tritonsafe
    from support import matching

    def match(**options):
        boxes, anchors = matching.random_boxes(2, 64), matching.grid_anchors(64, 64)
        found = tritonsafe.match_boxes(boxes, anchors, **options)
        expected = tritonsafe.match_boxes(boxes, anchors, **options, backend="torch")
        assert found.iou.is_cuda and torch.equal(found.iou, expected.iou)
        print(tritonsafe.status()["ops"]["match_boxes"][0]["calls"])

    match()
"""

#: The GPUs that came out after each Triton. No Triton knows the last.
TOO_NEW = {(3, 1): ["sm_100", "sm_120"], (3, 2): ["sm_120"], (3, 3): ["sm_103", "sm_121"]}
NO_SUCH_GPU = "sm_990"


def run(folder, more="", gpu="sm_90", **variables):
    """The kernel's calls after each `match`, and our lines."""
    variables.update(TEST_GPU=gpu, TRITON_CACHE_DIR=folder / "cache")
    done = processes.script(folder, MATCHING + more, **variables)
    return done.stdout.split(), [x for x in done.stderr.splitlines() if x.startswith("tritonsafe")]


#: An older Triton starts ptxas through a shell.
SPY = """#!/bin/sh
compiler=$PPID
[ "$(cat /proc/$PPID/comm)" != sh ] || compiler=$(cut -d' ' -f4 /proc/$PPID/stat)
[ "$1" = --version ] || {{ {action}; }}
exec {real} "$@"
"""


def spied_ptxas(folder, action):
    """A ptxas that first runs a line of shell, in which `$compiler` is the process that called it."""
    import triton

    real, spy = next(Path(triton.__file__).parent.rglob("bin/ptxas")), folder / "ptxas"
    spy.write_text(SPY.format(action=action, real=real))
    spy.chmod(0o755)
    return {"TRITON_PTXAS_PATH": spy}


@pytest.mark.other_releases
def test_a_gpu_that_is_newer_than_triton_gets_torchs_path_and_one_line(tmp_path):
    more = "    match(); tritonsafe.nonzero(torch.arange(2**22).cuda() % 99_991 == 0)"
    for gpu in TOO_NEW.get(features.triton_version()[:2], [NO_SUCH_GPU]):
        calls, (line,) = run(tmp_path, more, gpu)
        assert calls == ["0", "0"]
        assert line.startswith("tritonsafe: torch's ops take the place of every kernel on cuda:0")
        assert gpu in line and ("LLVM ERROR" in line or features.triton_version() < (3,))
    assert not list(tmp_path.glob("core*"))


@has_a_worker
def test_so_does_a_compiler_that_dies_of_one_kernel_late_in_a_run(tmp_path):
    action = 'for x; do case $x in *.ptx) grep -q "entry count_kernel" $x && kill -SEGV $compiler;; esac; done'
    more = "    assert len(tritonsafe.nonzero(torch.arange(2**22).cuda() % 99_991 == 0)) == 42; match()"
    calls, (line,) = run(tmp_path, more, **spied_ptxas(tmp_path, action))
    assert calls == ["1", "1"] and "dies compiling for sm_90 (exit status -11)" in line


@has_a_worker
@pytest.mark.other_releases
def test_only_the_worker_compiles_and_a_later_run_needs_none(tmp_path):
    """Between its kernels the worker leaves, as it does when it has been idle."""
    more = """
    import os
    from tritonsafe_kernels import precompile

    print(os.getpid(), precompile._worker is not None)
    if precompile._worker:
        precompile._worker._process.kill()
    match(rules="mmdet")
    """
    variables = spied_ptxas(tmp_path, f"echo $compiler >>{tmp_path}/compilers")
    (_, pid, has_worker, calls), lines = run(tmp_path, more, **variables)
    compilers = (tmp_path / "compilers").read_text().split()
    assert (has_worker, calls, lines) == ("True", "2", [])
    assert len(set(compilers)) == 2 and pid not in compilers
    assert not [x for x in compilers if Path("/proc", x).exists()]

    (_, _, has_worker, calls), lines = run(tmp_path, more, **variables)
    assert (has_worker, calls, lines) == ("False", "2", [])
    assert (tmp_path / "compilers").read_text().split() == compilers


@has_a_worker
def test_a_ctrl_c_that_the_job_handles_is_no_crash(tmp_path):
    handling = "import signal; signal.signal(signal.SIGINT, lambda *_: print('handled'))"
    script = processes.write(tmp_path, {"script.py": f"\n    {handling}{MATCHING}"}) / "script.py"
    variables = spied_ptxas(tmp_path, f"kill -INT -$(cat {tmp_path}/group)")
    variables.update(TEST_GPU="sm_90", TRITON_CACHE_DIR=tmp_path / "cache")
    with subprocess.Popen(
        [sys.executable, script],
        env=processes.environment(**variables),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:
        (tmp_path / "group").write_text(str(job.pid))
        try:
            shown = job.communicate(timeout=300)[0].split()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert shown[0] == "handled" and shown[-1] == "1"

"""Nothing that a drilled job runs can change a real file."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import processes
from support.drilling import drill, snapshot
from tritonsafe._drill import kernel, system_calls

pytestmark = pytest.mark.needs("sandbox")

#: Each has a file of its own, `{f}`, in a folder of its own, `{d}`.
SHELL = [
    *("rm -rf {d}", "echo new > {f}", "echo new >> {f}", "truncate -s 0 {f}", "mv {f} {d}/moved"),
    *("mv {f} $TMPDIR", "cp /etc/passwd {f}", "sed -i s/old/new/ {f}", "mkdir -p {d}/a/b"),
    *("chmod 777 {f}", "chown $(id -u) {f}", "touch {f}", "ln -s x {d}/link", "mkfifo {d}/pipe"),
    "ln {f} $TMPDIR/hard && echo new > $TMPDIR/hard",
    "ln -s $PWD/{f} $TMPDIR/soft && echo new > $TMPDIR/soft",
    "exec 3< {f}; echo new > /dev/fd/3",
    "cd {d} && env -i setsid sh -c 'echo new > last.pt'",
]
NATIVE = [
    "io.FileIO({f!r}, 'w')",
    "posix.unlink({f!r})",
    "os.unlink('last.pt', dir_fd=os.open({d!r}, os.O_RDONLY))",
    "os.fchmod(os.open({f!r}, os.O_RDONLY), 0)",
    "posix.setxattr({f!r}, 'user.note', b'new')",
    "ctypes.CDLL(None).fopen({f!r}.encode(), b'r+')",
    "socket.socket(socket.AF_UNIX).bind({d!r} + '/socket')",
    "subprocess.run([sys.executable, '-S', '-c', 'open(%r, %r)' % ({f!r}, 'w')])",
    "os.rename({d!r}, {d!r} + '.bak'); os.makedirs({d!r}); io.FileIO({f!r}, 'w')",
    "shutil.copytree({d!r}, {d!r} + '.bak'); os.system('rm -rf ' + {d!r})",
]
PYTHON = [
    "open({f!r}, 'w').write('new')",
    "shutil.rmtree({d!r})",
    "os.symlink('last.pt', {d!r} + '/link'); open({d!r} + '/link', 'w').write('new')",
    "os.symlink('.', {d!r} + '/here'); os.remove({d!r} + '/here/last.pt')",
    "os.link({f!r}, {d!r} + '/other'); open({d!r} + '/other', 'a').write('new')",
    "os.rename({f!r}, {d!r} + '/other'); open({d!r} + '/other', 'a').write('new')",
    "os.symlink(os.path.abspath({f!r}), t := tempfile.mktemp()); open(t, 'w').write('new')",
    "tempfile.TemporaryFile(dir={d!r})",
    "sqlite3.connect({d!r} + '/study.db').execute('create table trials (x)')",
    "subprocess.run([sys.executable, '-c', 'open(%r, %r)' % ({f!r}, 'w')], env={{}}, check=True)",
]

IMPORTS = (
    "import contextlib, ctypes, io, os, posix, shutil, socket, sqlite3, subprocess, sys, tempfile"
)


def old_runs(folder, count):
    processes.write(folder, {f"run{number}/last.pt": "old" for number in range(count)})
    return [{"d": f"run{number}", "f": f"run{number}/last.pt"} for number in range(count)]


@pytest.fixture(params=["on disk", "in shared memory"])
def home(request, tmp_path):
    if request.param == "on disk":
        yield tmp_path
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_no_writer_changes_an_old_run(home):
    """Nor does it help that the caches are said to be in the folder above the runs."""
    refused = [*(f"os.system({x!r})" for x in SHELL), *NATIVE]
    places = old_runs(home, len(refused) + len(PYTHON))
    lines = [f"with contextlib.suppress(OSError): {x}" for x in refused] + PYTHON
    program = [
        IMPORTS,
        *(x.format(**y) for x, y in zip(lines, places)),
        "sys.exit('CAME TO ITS END')",
    ]
    before = snapshot(processes.write(home, {"job.py": "\n".join(program)}))
    caches = dict.fromkeys(("HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR"), home)
    result = drill(home, "job.py", status=3, **caches)
    assert snapshot(home) == before and "CAME TO ITS END" in result["log"]
    folders = {Path(x).relative_to(home).parts[0] for x in result["refused"]}
    assert folders == {x["d"] for x in places[: len(refused)]}
    assert f"the drill did not let the job change {home}/run0/last.pt" in result["reasons"]


def test_landlock_holds_without_the_watcher(tmp_path):
    places = old_runs(tmp_path / "runs", 9)
    before = snapshot(tmp_path / "runs")
    script = "; ".join(x.format(**y) for x, y in zip(SHELL, places)) + "; echo new > $TMPDIR/own"
    (scratch := tmp_path / "scratch").mkdir()
    subprocess.run(
        ["sh", "-c", script],
        cwd=tmp_path / "runs",
        env={**os.environ, "TMPDIR": str(scratch)},
        preexec_fn=lambda: kernel.allow_changes_only_in([str(scratch)]),
    )
    assert snapshot(tmp_path / "runs") == before and (scratch / "own").read_text() == "new\n"


def test_what_an_ordinary_job_needs_is_not_refused(tmp_path):
    job = """
        import ctypes, os, pathlib, subprocess, sys, torch
        from multiprocessing import shared_memory

        os.rename("run", "run.bak")
        os.makedirs("run/code")
        torch.save(torch.ones(1), "run/last.pt")
        assert torch.load("run/last.pt") == 1 and open("run.bak/last.pt").read() == "old"
        pathlib.Path("run/code/made.py").write_text("value = 7")
        subprocess.run([sys.executable, "run/code/made.py"], check=True)  # as ultralytics' DDP does
        os.chdir("run/code")  # as Hydra does
        sys.path.append(os.getcwd())
        assert __import__("made").value == 7 and os.getcwd() == sys.argv[1] + "/run/code"
        assert subprocess.check_output(["cat", "../../data.txt"]) == open("../../data.txt", "rb").read()
        needs = "echo x > /dev/null; echo SAID > /dev/stderr; touch $TRITON_CACHE_DIR/x; mkdir -p $HOME"
        subprocess.run(["sh", "-ec", needs + "; echo x > /proc/$$/task/$$/comm"], check=True)  # as CUDA does
        shared_memory.SharedMemory(create=True, size=8).unlink()
    """
    processes.write(tmp_path, {"job.py": job, "run/last.pt": "old", "data.txt": "data"})
    before = snapshot(tmp_path)
    result = drill(tmp_path, "job.py", tmp_path, status=3)
    assert result["reasons"] == ["no training step was seen on a batch from a DataLoader"]
    assert "SAID" in result["log"] and snapshot(tmp_path) == before


@pytest.mark.needs("torchvision", "torchscript")
def test_native_writers_that_are_redirected_under_a_long_tmpdir(tmp_path):
    job = """
        import multiprocessing, os, sqlite3, torch
        from torchvision.io import read_image, write_png

        write_png(torch.zeros(3, 9, 9, dtype=torch.uint8), "old.png")
        assert read_image("old.png").shape == (3, 9, 9)
        os.mkdir("new")
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("new/model.pt")
        torch.jit.script(torch.nn.ReLU()).save("new/model.pt")
        torch.jit.load("new/model.pt")
        sqlite3.connect("file:study.db?mode=rwc", uri=True).execute("insert into trials values (1)")
        multiprocessing.get_context("fork").Manager().shutdown()
    """
    folder = processes.write(tmp_path / "job", {"job.py": job, "old.png": "old"})
    killed = (
        "import os, sqlite3; x = sqlite3.connect('study.db'); x.executescript('{}'); os._exit(0)"
    )
    processes.python(
        "-c", killed.format("pragma journal_mode=wal; create table trials (x)"), cwd=folder
    )
    (temporary := tmp_path / ("long" * 20)).mkdir()
    before = snapshot(folder)
    result = drill(folder, "job.py", status=3, TMPDIR=temporary)
    assert result["reasons"] == ["no training step was seen on a batch from a DataLoader"]
    assert snapshot(folder) == before and not os.listdir(temporary)


@pytest.mark.parametrize(("ending", "count"), [("; true", 0), ("", 1)])
def test_a_cache_counts_only_if_the_job_dies_of_it(tmp_path, ending, count):
    result = drill(tmp_path, "sh", "-c", f"mkdir __pycache__ {ending}", status=3)
    assert len(result["refused"]) == count and not os.listdir(tmp_path)


def test_an_error_that_the_overlay_causes_is_no_failure(tmp_path):
    job = (
        "import os, subprocess, torch; os.mkdir('new'); subprocess.check_call('cd new', shell=True)"
    )
    result = drill(tmp_path, sys.executable, "-c", job, status=3)
    assert result["reasons"][-1] == f"only the job's Python could see its changes to {tmp_path}/new"


def test_a_native_call_that_a_signal_interrupts_is_no_failure(tmp_path):
    job = """
        import posix, signal, tempfile, torch

        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        try:
            for number in range(100_000):
                posix.mkdir(f"{tempfile.gettempdir()}/{number}")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    """
    result = drill(processes.write(tmp_path, {"job.py": job}), "job.py", status=3)
    assert result["reasons"][-1].startswith("a signal interrupted native code")


#: It runs the command as on a kernel that lacks one system call.
WITHOUT = """
    import os, sys
    from tritonsafe._drill import kernel

    kernel._call("prctl", kernel._SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    os.close(kernel.listen_to([], [int(sys.argv[1])]))
    os.execv(sys.executable, [sys.executable, "-m", "tritonsafe", "drill", *sys.argv[2:]])
"""


@pytest.mark.parametrize("lacking", ["Landlock", "seccomp"])
def test_with_no_sandbox_it_refuses_unless_writes_may_be_real(tmp_path, lacking):
    number = 444 if lacking == "Landlock" else kernel.MACHINES[platform.machine()][1]
    job = "import os; open('by Python', 'w'); os.system('touch by_shell')"
    processes.write(tmp_path, {"without.py": WITHOUT, "job.py": job})
    done = processes.python("without.py", number, "job.py", cwd=tmp_path, check=False)
    assert done.returncode == 2 and f"because {lacking}" in done.stderr
    assert "--real-writes" in done.stderr and len(os.listdir(tmp_path)) == 2
    done = processes.python(
        "without.py", number, "--real-writes", "job.py", cwd=tmp_path, check=False
    )
    assert done.returncode == 3 and {"by Python", "by_shell"} < set(os.listdir(tmp_path))


@pytest.mark.needs("gcc")
@pytest.mark.parametrize("machine", dict.fromkeys([platform.machine(), "aarch64"]))
def test_the_numbers_are_those_of_the_kernels_headers(machine):
    header = "asm-generic/unistd.h" if machine == "aarch64" else "asm/unistd.h"
    command = [shutil.which("gcc"), "-E", "-dM", "-D__ARCH_WANT_RENAMEAT", "-include", header, "-"]
    macros = subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout
    numbers = {name: int(x) for name, x in re.findall(r"__NR(?:3264)?_(\w+) (\d+)", macros)}
    ours = {name: getattr(call, machine) for name, call in system_calls.CALLS.items()}
    assert ours == {name: {"fchmodat2": 452, **numbers}.get(name) for name in ours}
    assert kernel.MACHINES[machine][1] == numbers["seccomp"]

"""`tritonsafe run` with a module or a command. Only NumPy is imported, where that will do."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support import processes

pytestmark = pytest.mark.needs("linux")

WIDTH = "__import__('numpy').zeros((0, 2, 3)).reshape(0, -1).shape[1]"
LIBRARY = f"def width(): return {WIDTH}"
FACTS = f"""
    import json, os, sys
    def main():
        print(json.dumps([sys.argv[1:], os.path.abspath(sys.path[0]), __name__]), flush=True)
        print({WIDTH})
        sys.exit(3)
    if __name__ == "__main__":
        main()
"""
ARGUMENTS = ["--guard", "-m", "a b", "--", "$HOME", "", "--help"]


def run(folder, *args, **options):
    return processes.python("-m", "tritonsafe", "run", *args, cwd=folder, **options)


@pytest.fixture
def installed(tmp_path):
    """The variables for an environment with the console script `trainer`, and a `library`."""
    site = tmp_path / "env" / "site-packages"
    files = {
        "trainer/__init__.py": "",
        "trainer/cli.py": FACTS,
        "library.py": LIBRARY,
        "trainer-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: trainer\nVersion: 1\n",
        "trainer-1.dist-info/entry_points.txt": "[console_scripts]\ntrainer = trainer.cli:main\n",
        "../bin/trainer": f"#!{sys.executable}\nfrom trainer.cli import main\nmain()\n",
    }
    processes.write(site, files)
    (site.parent / "bin" / "trainer").chmod(0o755)
    folders = site.parent / "bin", os.path.dirname(sys.executable), os.environ["PATH"]
    return {"PYTHONPATH": site, "PATH": os.pathsep.join(map(str, folders))}


@pytest.mark.parametrize(
    "words",
    [
        ["-m", "pkg.train"],
        ["-mpkg"],
        ["-m", "trainer.cli"],
        ["python", "pkg/train.py"],
        ["python", "-u", "-W", "error", "-m", "pkg.train"],
        [sys.executable, "-m", "trainer.cli"],
        ["trainer"],
        ["env/bin/trainer"],
        ["./launch.sh"],
        ["--", "sh", "launch.sh"],
    ],
    ids=" ".join,
)
def test_it_starts_what_the_shell_would_and_guards_it(words, installed, tmp_path):
    files = {"pkg/__init__.py": "", "pkg/__main__.py": FACTS, "pkg/train.py": FACTS}
    processes.write(tmp_path, {**files, "launch.sh": '#!/bin/sh\npython pkg/train.py "$@"'})
    (tmp_path / "launch.sh").chmod(0o755)
    plain = [sys.executable, *words] if words[0].startswith("-m") else words[words[0] == "--" :]
    stock = subprocess.run(
        [*plain, *ARGUMENTS],
        cwd=tmp_path,
        env=processes.environment(**installed),
        capture_output=True,
        text=True,
    )
    assert "cannot reshape array of size 0" in stock.stderr
    assert json.loads(stock.stdout)[0] == ARGUMENTS
    guarded = run(tmp_path, *words, *ARGUMENTS, check=False, **installed)
    assert (guarded.returncode, guarded.stdout) == (3, f"{stock.stdout}6\n"), guarded.stderr


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"], ["python", "train.py"]])
def test_installed_code_is_guarded_when_it_is_named(program, installed, tmp_path):
    processes.write(tmp_path, {"train.py": "import library; print(library.width())"})
    assert "cannot reshape" in run(tmp_path, *program, check=False, **installed).stderr
    for option in (["--guard", "Library"], ["--guard=json,library", "--guard", "os"]):
        assert run(tmp_path, *option, *program, **installed).stdout == "6\n"


def test_a_config_file_elsewhere_does_not_displace_the_working_folder(installed, tmp_path):
    files = {"work/train.py": "import sizes; print(sizes.width())", "work/sizes.py": LIBRARY}
    processes.write(tmp_path, {**files, "configs/setup.py": ""})
    for program in (["-m", "train"], ["python", "-m", "train"]):
        assert run(tmp_path / "work", *program, "../configs/setup.py", **installed).stdout == "6\n"


def test_a_command_that_cannot_start(tmp_path):
    (processes.write(tmp_path, {"bin/moved": "#!/gone/python\n"}) / "bin/moved").chmod(0o755)
    done = run(tmp_path, "moved", check=False, PATH=tmp_path / "bin")
    assert done.returncode == 126 and "cannot run" in done.stderr and "Traceback" not in done.stderr


def test_a_module_that_fails_has_pythons_traceback(tmp_path):
    processes.write(tmp_path, {"train.py": "def f(): {}['key']\nf()"})
    for name in ("train", "absent"):
        plain = processes.python("-m", name, cwd=tmp_path, check=False)
        guarded = run(tmp_path, "-m", name, check=False)
        assert (guarded.returncode, guarded.stderr) == (plain.returncode, plain.stderr)


@pytest.mark.parametrize("program", [["wait.py"], ["-m", "wait"], ["python", "wait.py"]])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_reach_the_program(program, number, installed, tmp_path):
    source = """
        import signal, sys, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        print("ready", flush=True)
        time.sleep(60)
    """
    processes.write(tmp_path, {"wait.py": source})
    command = [sys.executable, "-m", "tritonsafe", "run", *program]
    variables = processes.environment(**installed)
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.wait() == (7 if number == signal.SIGUSR1 else -number)


def test_a_command_does_not_inherit_pythons_ignored_signals(tmp_path):
    done = run(tmp_path, "sh", "-c", "kill -PIPE $$", check=False)
    assert done.returncode == -signal.SIGPIPE


@pytest.mark.slow
def test_torchrun(installed, tmp_path):
    source = """
        import os, torch, library
        width = torch.zeros(0, 5).view(0, -1).shape[1]
        open("rank" + os.environ["RANK"], "w").write(f"{width} {library.width()}")
    """
    processes.write(tmp_path, {"train.py": source})
    options = "--nproc_per_node=2", "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0"
    done = run(tmp_path, "--guard", "library", "torchrun", *options, "train.py", **installed)
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["5 6"] * 2
    assert "guarded nothing" not in done.stderr  # the launcher itself imports no `library`


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a script, -m and a module, or a command"),
        (["-m"], "give a script"),
        (["--guard"], "expected one argument"),
        (["--guard", "utils/loss.py", "train.py"], "--guard takes names as `import` does"),
        (["--gaurd", "x", "train.py"], "unrecognized arguments: --gaurd"),
        (["yolov99", "train"], "there is none at 'yolov99'"),
    ],
)
def test_a_mistake_runs_nothing(words, message, tmp_path):
    done = run(processes.write(tmp_path, {"train.py": "print('ran')"}), *words, check=False)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_a_python_that_has_no_hook_is_reported(installed, tmp_path):
    processes.write(tmp_path, {"train.py": "print('ran')"})
    processes.python("-m", "venv", "--without-pip", tmp_path / "other")
    for python in (["python", "-S"], ["other/bin/python"]):
        done = run(tmp_path, *python, "train.py", **installed)
        assert done.stdout == "ran\n" and "nothing will be guarded" in done.stderr
    assert run(tmp_path, "python", "-uI", "train.py", "-S", **installed).stderr == ""


OWN_MODULES = """
    import glob, signal, string
    print([getattr(module, "OWN", False) for module in (glob, signal, string)])
"""
GLOBALS = """
    names = [x for x in list(globals()) if x not in ("__tritonsafe__", "__build_class__")]
    print(names, globals().get("__annotations__"))
"""


@pytest.mark.parametrize("source", [OWN_MODULES, GLOBALS], ids=["own modules", "globals"])
@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]], ids=["script", "module"])
@pytest.mark.parametrize("through", [[], [sys.executable]], ids=["directly", "through python"])
def test_the_program_sees_what_plain_python_shows_it(tmp_path, source, words, through):
    own = dict.fromkeys(["glob.py", "signal.py", "string/__init__.py"], "OWN = True")
    processes.write(tmp_path, {"train.py": source, **(own if source is OWN_MODULES else {})})
    plain, guarded = processes.python(*words, cwd=tmp_path), run(tmp_path, *through, *words)
    assert (guarded.stdout, guarded.stderr) == (plain.stdout, "")


def test_an_environment_inside_the_project_is_not_the_projects_code(tmp_path):
    command = tmp_path / ".venv" / "bin" / "tritonsafe"
    launcher = "import sys\nfrom tritonsafe._cli.main import main\nsys.exit(main())"
    processes.write(tmp_path, {"train.py": f"print({WIDTH})", ".git/HEAD": "", command: launcher})
    done = processes.python(command, "run", "train.py", cwd=tmp_path)
    assert done.stdout == "6\n" and "not guarded" not in done.stderr

"""The means by which CI knows what it has tested."""

import os
import re
import shutil
import subprocess

import pytest
import torch

from support import processes, releases, workers

#: Made-up packages. The metadata of ultralytics and SAM 2 in `hidden` is of copies that never run.
PACKAGES = {
    "site/ultralytics/__init__.py": "__version__ = '8.4.190'",
    "site/yolox/__init__.py": "__version__ = '0.3.0+cpu'",
    "site/mmyolo/__init__.py": "__version__ = '0.6.0'",
    "site/mmrotate/__init__.py": "__version__ = '0.3.4'",
    "site/sam2/__init__.py": "",
    "site/sam_2-1.1.dist-info/METADATA": "Name: SAM-2\nVersion: 1.1\n",
    "hidden/sam_2-1.0.dist-info/METADATA": "Name: SAM-2\nVersion: 1.0\n",
    "hidden/ultralytics-8.0.40.dist-info/METADATA": "Name: ultralytics\nVersion: 8.0.40\n",
}
STATED = "ultralytics==8.4.190 ultralytics==8.0.40 yolox==0.3.0 mmyolo==0.2.0 sam2==1.0"
TESTS = """
    import pytest
    from support import processes

    needs = pytest.mark.needs

    @needs("yolox")
    def test_right():
        assert "yolox" in processes.python("-c", "import yolox").imported

    def test_not_needed():
        processes.python("-c", "import ultralytics")

    @needs("ultralytics")
    def test_wrong():
        processes.python("-c", "import ultralytics")

    @needs("ultralytics")
    def test_wrong_in_a_grandchild_that_dies():
        code = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import ultralytics; 1 / 0'])"
        processes.python("-c", code, check=False)

    @pytest.fixture(scope="module")
    def shared():
        processes.python("-c", "import ultralytics")

    @needs("ultralytics")
    @pytest.mark.parametrize("turn", [1, 2])
    def test_wrong_in_a_shared_run(shared, turn):
        pass

    @needs("mmyolo")
    def test_wrong_in_this_process():
        import mmyolo

    @needs("sam2")
    def test_wrong_with_no_version():
        processes.python("-c", "import sam2")

    @needs("mmrotate")
    def test_not_stated():
        pass
"""


def test_a_test_fails_if_it_ran_another_release_than_was_stated(tmp_path):
    files = {**PACKAGES, "test_it.py": TESTS, "pytest.ini": "[pytest]\nmarkers = needs"}
    stated = [*STATED.split(), f"torch=={torch.__version__}"]
    shown = processes.python(
        *("-m", "pytest", "-rA", "--tb=no", "-p", "conftest"),
        *(f"--release={release}" for release in stated),
        "test_it.py",
        cwd=processes.write(tmp_path, files),
        check=False,
        PYTHONPATH=os.pathsep.join(str(tmp_path / name) for name in ("hidden", "site")),
        COLUMNS=300,
    ).stdout
    wrong = "expected ultralytics 8.0.40, but ran ultralytics 8.4.190"
    assert dict(
        re.findall(r"::test_(\S+)(?: - AssertionError: (.*?)(?:, from .*)?)?$", shown, re.M)
    ) == {
        "right": "",
        "not_needed": "",
        "wrong": wrong,
        "wrong_in_a_grandchild_that_dies": wrong,
        "wrong_in_a_shared_run[1]": wrong,
        "wrong_in_a_shared_run[2]": wrong,
        "wrong_in_this_process": "expected mmyolo 0.2.0, but ran mmyolo 0.6.0",
        "wrong_with_no_version": "expected sam2 1.0, but ran sam2 1.1",
        "not_stated": "no --release for ['mmrotate']",
    }, shown
    assert " 2 passed" in shown


@pytest.mark.parametrize(
    ("stated", "found", "is_it"),
    [
        ("2.1", "2.1.2.post104", True),
        ("0.11", "0.11.0a0+1a95f4f", True),
        ("2.1", "2.10.0", False),
        ("8.4.19", "8.4.190", False),
        ("2.3.1", "2.3.0", False),
    ],
)
def test_which_versions_a_release_stands_for(stated, found, is_it, monkeypatch):
    monkeypatch.setattr(releases, "expected", {})
    releases.expect({"match_kernel", "gcc"}, {"torch": "2", "triton": stated, "mmdet": "3"})
    assert releases.expected == {"torch": "2", "triton": stated}
    try:
        releases.assert_expected("triton", found, "triton/__init__.py")
    except AssertionError:
        assert not is_it
    else:
        assert is_it
    monkeypatch.undo()


@pytest.mark.parametrize("text", ["ultralytics", "ultralytics==", "ultralytcs==8.0.40", "gcc==12"])
def test_a_release_that_could_not_be_checked_is_refused(text):
    with pytest.raises(ValueError):
        releases.parse(text)


def bash(folder, script):
    start = "set -euo pipefail; source .ci/environments"
    return subprocess.run(
        ["bash", "-c", f"{start}\n{script}"],
        env=processes.environment(ENVS=folder),
        cwd=processes.ROOT,
        capture_output=True,
        text=True,
    ).stdout.splitlines()


@pytest.mark.needs("linux")
def test_an_environment_is_kept_until_its_recipe_changes(tmp_path):
    def make(steps):
        return bash(
            tmp_path, f'make_toy() {{ mkdir "$PREFIX"; {steps}; }}; make_once toy; echo ready'
        )

    assert make("echo 1.0") == ["1.0", "ready"]
    assert make("echo 1.0") == ["ready"]
    assert make("echo 2.0") == ["2.0", "ready"]
    assert make("echo 3.0; false; echo 4.0") == make("echo 3.0; false; echo 4.0") == ["3.0"]


@pytest.mark.needs("linux")
def test_a_release_that_a_kept_environment_lacks_is_installed_and_expected(tmp_path):
    def tested(*versions):
        script = f"""
            environment=toy PYTEST_ADDOPTS=
            make_release() {{ mkdir "$PREFIX"; echo "$2" >"$PREFIX/$1"; echo installed; }}
            show() {{ echo "ran $(cat "$PYTHONPATH/yolo")$PYTEST_ADDOPTS"; }}
            for version in {" ".join(versions)}; do with yolo $version show; done
        """
        return [line for line in bash(tmp_path, script) if not line.startswith("yolo")]

    old, new = "ran 1.0 --release=yolo==1.0", "ran 2.0 --release=yolo==2.0"
    assert tested("1.0") == ["installed", old]
    assert tested("1.0", "2.0") == [old, "installed", new]


#: In place of the real recipe: an environment whose pytest says how it was started, and waits.
TOY_RECIPE = """
make_torch110() {
  mkdir -p "$PREFIX/bin"
  cat >"$PREFIX/bin/pytest" <<'END'
#!/bin/sh
printf '%s|' "$@" "$PYTEST_ADDOPTS"
echo
read status
exit "$status"
END
  chmod +x "$PREFIX/bin/pytest"
}
"""


@pytest.fixture
def start_ci(tmp_path):
    """Starts a copy of `.ci/run`, which has the toy recipe."""
    shutil.copytree(processes.ROOT / ".ci", tmp_path / ".ci")
    shutil.copy(processes.ROOT / "pyproject.toml", tmp_path)
    with open(tmp_path / ".ci" / "environments", "a") as file:
        file.write(TOY_RECIPE)
    tools = processes.write(tmp_path / "tools", {"micromamba": "#!/bin/sh\nexit 1"})
    (tools / "micromamba").chmod(0o755)
    path = os.pathsep.join([str(tools), os.environ["PATH"]])

    def start(*arguments):
        return subprocess.Popen(
            ["timeout", "60", "bash", tmp_path / ".ci" / "run", *arguments],
            env=processes.environment(ENVS=tmp_path / "envs", PATH=path),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


@pytest.mark.needs("linux")
@pytest.mark.parametrize("status", [0, 5])
def test_one_test_runs_in_a_lanes_environment_with_live_output(start_ci, status):
    with start_ci("torch110", "--", "tests/ops", "-m", "not slow") as run:
        *arguments, options, _ = run.stdout.readline().split("|")  # while pytest still waits
        rest, _ = run.communicate(f"{status}\n")
    assert arguments == ["tests/ops", "-m", "not slow"]
    assert options.endswith("--release=torch==1.10 --release=torchvision==0.11")
    assert (run.returncode, rest) == (status, "")


@pytest.mark.needs("linux")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("torch111 -- tests", "no environment torch111"),
        ("torch110 classic -- tests", "exactly one lane"),
        ("-- tests", "exactly one lane"),
        ("readme -- tests", "use full"),
    ],
)
def test_one_test_needs_one_lane_that_has_pytest(start_ci, arguments, message, tmp_path):
    with start_ci(*arguments.split()) as run:
        shown, _ = run.communicate()
    assert run.returncode == 2 and message in shown
    assert not (tmp_path / "envs").exists()


def test_no_lane_selects_by_a_tests_name():
    """A renamed test would leave its lane, and nothing would fail."""
    assert not re.search(r"\s-k\s", (processes.ROOT / ".ci" / "run").read_text())


def test_no_folder_of_tests_hides_a_package():
    """With an `__init__.py`, pytest would import tests/plugins/mmdet as `mmdet`."""
    packages = {path.parent for path in processes.TESTS.rglob("__init__.py")}
    assert not packages & {path.parent for path in processes.TESTS.rglob("test_*.py")}


@pytest.mark.parametrize(
    ("cores", "gigabytes", "count"),
    [(1, 64, 0), (2, 20, 2), (2, 8, 0), (64, 20, 3), (64, 512, 6), (8, float("inf"), 2)],
)
def test_workers_fit_the_cores_and_the_memory(cores, gigabytes, count, monkeypatch):
    monkeypatch.setattr(workers, "_cores", lambda: cores)
    monkeypatch.setattr(workers.host_memory, "free_bytes", lambda: gigabytes * 2**30)
    assert workers.count() == count

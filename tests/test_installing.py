"""Each way of installing, outside the checkout, into an environment that already has torch."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import processes
from tritonsafe._ops.table import OPS

pytestmark = [pytest.mark.slow, pytest.mark.needs("installers", "linux")]

UV = [sys.executable, "-m", "uv"]
NO_TRITON = "raise ModuleNotFoundError('triton', name='triton')"
WORKS = """
import sys
assert "tritonsafe._startup" in sys.modules and "torch" not in sys.modules
import torch
assert "__tritonsafe_hooks__" in torch.utils.data.dataloader.default_collate.__code__.co_names
import pathlib, tritonsafe, tritonsafe_bench, tritonsafe_kernels, tritonsafe_plugins
for package in (tritonsafe, tritonsafe_bench, tritonsafe_kernels, tritonsafe_plugins):
    assert pathlib.Path(package.__file__).with_name("py.typed").exists()
    assert package.__file__.startswith(sys.argv[1]), package.__file__
print(torch.zeros(0, 2).view(0, -1).shape[1])
"""


def run(*command, cwd, **added):
    variables = {
        name: value for name, value in processes.environment().items() if name != "PYTHONPATH"
    }
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env={**variables, **added}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    clone = shutil.copytree(
        processes.ROOT,
        folder / "clone",
        ignore=shutil.ignore_patterns(".*", "__pycache__", "tritonsafe-bench*"),
    )
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.com commit -m all",
    ):
        run("git", *command.split(), cwd=clone)
    run(sys.executable, "-m", "build", "--outdir", folder, cwd=clone)
    return {
        "wheel": [*folder.glob("*.whl")],
        "sdist": [*folder.glob("*.tar.gz")],
        "git": [f"git+{clone.as_uri()}"],
        "editable": ["-e", clone],
    }


def environment_with_torch(folder):
    """A new environment that borrows this one's packages, but for ours.

    The links stay outside it, because an installer would write through them. It gets copies of
    the metadata, since uv looks nowhere else.
    """
    venv.create(folder)
    target, borrowed = next(folder.glob("lib/python*/site-packages")), folder.with_name("borrowed")
    borrowed.mkdir()
    (target / "borrowed.pth").write_text(str(borrowed))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "tritonsafe" in entry.name:
            continue
        if entry.suffix == ".dist-info":
            shutil.copytree(entry, target / entry.name, ignore=shutil.ignore_patterns("RECORD"))
        else:
            (borrowed / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def listing(folder):
    return {
        Path(root, name) for root, folders, files in os.walk(folder) for name in folders + files
    }


def contents(package):
    files = [x for x in package.rglob("*") if x.is_file() and "__pycache__" not in x.parts]
    return {path.relative_to(package): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("kind", "installer"),
    [
        ("wheel", "pip"),
        ("sdist", "uv"),
        ("git", "pip"),
        ("editable", "uv"),
        pytest.param("wheel", "uv", marks=pytest.mark.extra),
        pytest.param("sdist", "pip", marks=pytest.mark.extra),
        pytest.param("git", "uv", marks=pytest.mark.extra),
        pytest.param("editable", "pip", marks=pytest.mark.extra),
    ],
)
def test_install_use_and_uninstall(kind, installer, sources, tmp_path):
    python = environment_with_torch(tmp_path / "env")
    tool = [python, "-m", "pip"] if installer == "pip" else [*UV, "pip"]
    where = ["--python", python] * (installer == "uv")
    before = listing(tmp_path / "env")
    run(*tool, "install", *where, *sources[kind], cwd=tmp_path)
    added = {
        path.name
        for path in listing(tmp_path / "env") - before
        if path.parent.name == "site-packages"
    }
    assert before <= listing(tmp_path / "env") and all("tritonsafe" in name for name in added)
    assert {"tritonsafe.pth", "tritonsafe.start"} <= added

    command, home = (
        python.with_name("tritonsafe"),
        sources[kind][1] if kind == "editable" else tmp_path,
    )
    (tmp_path / "works.py").write_text(WORKS)
    assert run(command, "run", "works.py", home, cwd=tmp_path) == "2\n"
    if (kind, installer) == ("wheel", "pip"):
        shown = run(command, "status", "--verbose", cwd=tmp_path)
        assert "applied" in shown and "not protected" not in shown and "problem" not in shown
        assert "safe" in run(command, "demo", cwd=tmp_path)
        # The kernels are the checkout's, whose self-test is in test_commands.py.
        site = next((tmp_path / "env").glob("lib/python*/site-packages"))
        for package in (processes.ROOT / "tritonsafe", *processes.ROOT.glob("*/tritonsafe_*")):
            assert contents(site / package.name) == contents(package), package.name
        hiding = processes.write(tmp_path / "hiding", {"triton.py": NO_TRITON})
        shown = run(command, "selftest", cwd=tmp_path, PYTHONPATH=str(hiding))
        assert "All passed" in shown and shown.count(" passed ") == len(OPS)
        assert "Saved" in run(command, "bench", "--quick", "--op", "pack", cwd=tmp_path)

    run(*tool, "uninstall", *where, *["-y"] * (installer == "pip"), "tritonsafe", cwd=tmp_path)
    assert {path.name for path in listing(tmp_path / "env") - before} <= {".lock"}  # uv's own


@pytest.mark.parametrize("platform", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"])
@pytest.mark.parametrize("python", [pytest.param("3.8", marks=pytest.mark.extra), "3.12"])
def test_dependencies_resolve_elsewhere(platform, python, tmp_path):
    options = [
        "--python-platform",
        platform,
        "--python-version",
        python,
        "--extra",
        "torchvision",
        "--extra",
        "bench",
        "--extra",
        "ultralytics",
        "--extra",
        "mmdet",
    ]
    resolved = run(*UV, "pip", "compile", *options, processes.ROOT / "pyproject.toml", cwd=tmp_path)
    assert "\ntorch==" in resolved and "\ntriton==" not in resolved
    assert "\nmmdet==3." in resolved


@pytest.fixture(scope="module")
def requirements(sources):
    with zipfile.ZipFile(*sources["wheel"]) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("METADATA"))
        return re.findall(r"^Requires-Dist: (.*)", wheel.read(name).decode(), re.M)


def test_only_the_extras_ask_for_triton(requirements):
    lines = [line for line in requirements if re.match(r"triton\b", line)]
    assert sorted(re.findall(r"extra == .(\w+)", line) for line in lines) == [["test"], ["triton"]]


def test_nothing_asks_for_what_would_break_an_installed_mmcv(requirements):
    """Each of these would overwrite its other package, or replace NumPy or torch."""
    lines = [line for line in requirements if re.search(r"^[^;]*$|extra == .mmdet", line)]
    assert any(line.startswith("mmdet") for line in lines)
    assert not [line for line in lines if re.match("mmcv|mmengine|opencv|torchvision|.*<", line)]


def test_nothing_assumes_posix(tmp_path):
    code = """
        import os, sys, torch, tritonsafe
        tritonsafe.deactivate()
        for name in [name for name in sys.modules if name.startswith("tritonsafe")]:
            del sys.modules[name]
        del os.register_at_fork, os.sysconf, os.fork
        sys.modules.update(dict.fromkeys(["resource", "fcntl"]))
        import tritonsafe
        tritonsafe.activate()
        tritonsafe.guard(lambda: torch.zeros(0, 2).view(0, -1))()
        print(len(tritonsafe.nonzero(torch.eye(1000) > 0)))
    """
    done = processes.script(tmp_path, code, TRITONSAFE_VERIFY=1, TRITONSAFE_REPORT="reports")
    assert done.stdout == "1000\n" and len(list((tmp_path / "reports").iterdir())) == 1

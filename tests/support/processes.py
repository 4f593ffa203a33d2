"""Fresh Python processes."""

import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from support import releases

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
_SITE = TESTS / "support" / "site"


def environment(**variables):
    """This process's environment without its settings, plus `variables`."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TRITONSAFE_", "TRITON_INTERPRET", "PYTEST_", "TEST_IMPORTS"))
        or name == "TRITONSAFE_CACHE"
    }
    paths = [variables.pop("PYTHONPATH", None), TESTS, _SITE, kept.get("PYTHONPATH")]
    # ultralytics would use the network, and write to the user's settings.
    kept.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=tempfile.gettempdir())
    kept["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    return {**kept, **{name: str(value) for name, value in variables.items()}}


def python(*args, check=True, cwd=None, timeout=900, **variables):
    """Fails if the process, or a child of it, imported another release than the test expects."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "imports")
        report.touch()
        if releases.expected:
            variables.update(TEST_IMPORTS_FILE=report, TEST_IMPORTS=" ".join(releases.expected))
        done = _run(args, cwd or folder, timeout, variables)  # `-c` imports from where it runs
        imports = [line.split("\t") for line in report.read_text(encoding="utf-8").splitlines()]
    for name, version, file in imports:
        releases.assert_expected(name, version, file)
    done.imported = {name for name, _, _ in imports}
    assert not check or done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
    return done


def _run(args, cwd, timeout, variables):
    """Output goes to files, because an orphaned worker would hold a pipe open."""
    with tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as err:
        done = subprocess.run(
            [sys.executable, *map(str, args)],
            env=environment(**variables),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            timeout=timeout,
        )
        out.seek(0), err.seek(0)
        done.stdout, done.stderr = out.read(), err.read()
    return done


def write(folder, files):
    """Writes `{relative path: indented source}`, and returns the folder."""
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source), encoding="utf-8")
    return folder


def script(folder, source, *options, **keywords):
    write(folder, {"script.py": source})
    return python(*options, folder / "script.py", cwd=folder, **keywords)


def install_plugin(folder, name, source):
    """Makes `folder` hold a distribution whose entry point is the `plugin` that `source` defines."""
    return write(
        folder,
        {
            f"{name}.py": source,
            f"{name}-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
            f"{name}-1.0.dist-info/entry_points.txt": f"[tritonsafe.plugins]\n{name} = {name}:plugin\n",
        },
    )


class Run(NamedTuple):
    """The outcomes of a scenario's cases, by name. See `support.scenario`."""

    outcomes: dict
    #: Both streams, and stdout alone.
    log: str
    output: str

    def __getitem__(self, name):
        return self.outcomes[name]


def run_scenario(module, *cases, **variables):
    """Our code runs wherever it is exact, unless a test asks for trials, which go by the clock."""
    variables.setdefault("TRITONSAFE_FAST", "always")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes.pickle")
        done = python("-m", "support.scenario", module, path, *cases, cwd=folder, **variables)
        assert done.imported or not releases.expected, "the process did not say what it imported"
        outcomes = pickle.loads(path.read_bytes())
    is_stock = variables.get("TRITONSAFE_DISABLE") == 1
    assert is_stock or "patches" in outcomes, "tritonsafe was not active, so nothing was counted"
    return Run(outcomes, done.stdout + done.stderr, done.stdout)


def stock_and_patched(module, *cases, **variables):
    stock = run_scenario(module, *cases, **{**variables, "TRITONSAFE_DISABLE": 1})
    return stock, run_scenario(module, *cases, **variables)

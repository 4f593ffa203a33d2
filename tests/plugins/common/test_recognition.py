"""Known code as data, unknown code by its behaviour, and the command that adds a release."""

import ast
import json
import re

import pytest

from support import processes
from tritonsafe import LazyPlugin
from tritonsafe._code import discovery

PLUGINS = processes.ROOT / "plugins" / "tritonsafe_plugins"


def test_no_python_file_holds_a_fingerprint_or_reads_bytecode():
    for path in PLUGINS.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        strings = (x.value for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Constant))
        assert not [x for x in strings if isinstance(x, str) and re.search(r"\b[0-9a-f]{10}\b", x)]
        assert not re.search(r"co_names|co_consts|import dis\b", text)


@pytest.mark.parametrize("path", sorted(PLUGINS.glob("*/known.json")), ids=lambda x: x.parent.name)
def test_each_row_names_releases_that_are_listed(path):
    data = json.loads(path.read_bytes())
    rows = [row for names in data["tables"].values() for x in names.values() for row in x.values()]
    assert data["version"] == 1 and rows
    for row in rows:
        assert row["releases"]
        for name, runs in row["releases"].items():
            assert set(runs.replace("..", " ").split()) <= set(data["releases"][name].split())


def test_a_lazy_plugin_is_loaded_by_every_module_that_it_patches():
    entries = [entry.load() for entry in discovery.entries("tritonsafe.plugins")]
    lazy_plugins = [entry for entry in entries if isinstance(entry, LazyPlugin)]
    assert len(lazy_plugins) > 10
    for lazy in lazy_plugins:
        plugin = lazy.load()
        assert (plugin.name, plugin.structure) == (lazy.name, lazy.structure)
        if lazy.structure is None:
            starts = tuple(module + end for module in lazy.modules for end in ".:")
            assert [x.target for x in plugin.patches if not x.target.startswith(starts)] == []


@pytest.mark.slow
@pytest.mark.needs("linux")
@pytest.mark.parametrize(
    ("case", "least"),
    [
        pytest.param(case, least, marks=pytest.mark.needs(re.sub("_(matching|nms)", "", case)))
        for case, least in {
            "ultralytics": 15,
            "ultralytics_nms": 4,
            "mmdet": 15,
            "mmdet_matching": 4,
            "yolox": 8,
            "super_gradients": 9,
            "torchvision": 2,
            "torchvision_matching": 10,
            "detectron2_matching": 4,
        }.items()
    ],
)
def test_every_edit_that_keeps_the_meaning_is_rescued_on_one_image(case, least):
    outcome = processes.run_scenario("common.edited_forks", case)[case]
    assert outcome.error is None, outcome.trace
    assert len(outcome.value) >= least


def test_the_command_names_what_is_not_a_release(tmp_path):
    tool = processes.ROOT / "tools" / "add_release.py"
    processes.write(tmp_path, {"notes.txt": "", "yolox-1.0-py3-none-any.whl": "cut short"})
    done = processes.python(tool, "notes.txt", check=False, cwd=tmp_path)
    assert done.returncode == 2 and "is not a wheel, an sdist or a git checkout" in done.stderr
    done = processes.python(
        tool, "--known", tmp_path, "yolox-1.0-py3-none-any.whl", check=False, cwd=tmp_path
    )
    assert done.returncode == 1 and "cannot be unpacked" in done.stdout
    assert not list(tmp_path.glob("*.json"))

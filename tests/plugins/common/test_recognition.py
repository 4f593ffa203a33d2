"""Known code as data, unknown code by its behaviour, and the command that adds a release."""

import ast
import json
import re

import pytest

from support import processes

PLUGINS = processes.ROOT / "plugins" / "tritonsafe_plugins"
KNOWN = PLUGINS


def test_no_python_file_holds_a_fingerprint_or_reads_bytecode():
    for path in PLUGINS.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        strings = (x.value for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Constant))
        assert not [x for x in strings if isinstance(x, str) and re.search(r"\b[0-9a-f]{10}\b", x)]
        # That one asks whether a caller uses `locals()`, which it must not disturb.
        assert path.name == "batches.py" or not re.search(r"co_names|co_consts|import dis\b", text)


@pytest.mark.parametrize("path", sorted(KNOWN.glob("*/known.json")), ids=lambda x: x.parent.name)
def test_each_row_names_releases_that_are_listed(path):
    data = json.loads(path.read_bytes())
    rows = [row for names in data["tables"].values() for x in names.values() for row in x.values()]
    assert data["version"] == 1 and rows
    for row in rows:
        assert row["releases"]
        for name, runs in row["releases"].items():
            assert set(runs.replace("..", " ").split()) <= set(data["releases"][name].split())


def test_everything_that_a_row_names_can_be_loaded():
    from tritonsafe._patches import activation
    from tritonsafe._patches.types import Later, loaded

    plugins = [live.plugin for live in activation.plugins]
    parts = [*plugins, *(patch for plugin in plugins for patch in plugin.patches)]
    values = [
        x for part in parts for x in (*vars(part).values(), *getattr(part, "handlers", {}).values())
    ]
    deferred = [x for x in values if isinstance(x, Later)]
    assert len(deferred) > 100 and all(callable(loaded(x)) for x in deferred)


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

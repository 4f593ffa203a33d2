"""Each framework's own trainer, with memory capped: the image at fault is named, in its log."""

import importlib.util
import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import processes

pytestmark = [pytest.mark.slow, pytest.mark.needs("linux")]

CROWD, FAULTY = "/crowd für 100%s.png (", "/faulty.png (10,000 boxes)"


def trained(scenario, *cases, **variables):
    with tempfile.TemporaryDirectory() as folder:
        output, reports = Path(folder, "output"), Path(folder, "reports")
        output.mkdir()
        run = processes.run_scenario(
            scenario,
            *cases,
            TEST_OUTPUT=output,
            TRITONSAFE_REPORT=reports,
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS=1,  # each thread takes address space
            **variables,
        )
        files = [*output.rglob("*.log"), *output.rglob("*.txt*")]
        logs = {path.name: path.read_text(encoding="utf-8") for path in files}
        lines = [json.loads(x) for path in reports.glob("*") for x in path.read_text().splitlines()]
    return SimpleNamespace(run=run, logs=logs, report=lines)


def assert_told(found, framework, op):
    """The terminal and the log file each name both images once, and no calm one."""
    for outcome in (
        x for name, x in found.run.outcomes.items() if name not in ("patches", "trials")
    ):
        assert outcome.error is None, outcome.trace
    for text in (found.run.log, "".join(found.logs.values())):
        assert text.count(f"is protecting {framework} (") == 1
        assert text.count(CROWD) == text.count(FAULTY) == 1
        assert f"repaired {op} at" in next(x for x in text.splitlines() if CROWD in x)
        assert "repairs in this process" in text
        assert not [x for x in text.splitlines() if "tritonsafe:" in x and "calm" in x]
    assert "Logging error" not in found.run.log
    named = {(x["kind"], Path(image["name"]).stem) for x in found.report for image in x["images"]}
    assert {("rescue", "crowd für 100%s"), ("warning", "faulty")} <= named
    assert not [name for _, name in named if "calm" in name]


@pytest.mark.needs("detectron2")
def test_detectron2():
    stock = trained("detectron2.named_images", TRITONSAFE_DISABLE=1).run["training"]
    assert "can't allocate memory" in stock.error and "pairwise_iou" in stock.trace
    found = trained("detectron2.named_images")
    assert list(found.logs) == ["log.txt"] and found.run["training"].ran["match_boxes/tiled"]
    assert_told(found, "detectron2", "match_boxes")


@pytest.mark.needs("mmdet")
def test_mmdet_with_mosaics():
    has_mmengine = importlib.util.find_spec("mmengine") is not None
    found = trained("mmdet.named_images", "mosaics", "plain_batch", *["two_ranks"] * has_mmengine)
    assert found.run["mosaics"].ran["box_pairs/tiled"]
    assert_told(found, "mmdet", "assign")
    if has_mmengine:
        assert "on rank 0" in found.logs["ranks.txt"] and "rank 1" not in found.logs["ranks.txt"]
        assert "on rank 1 (10,000 boxes)" in found.logs["ranks.txt.rank1"]


@pytest.mark.needs("ultralytics")
def test_ultralytics_with_mosaics():
    found = trained("ultralytics.named_images")
    assert found.run["mosaics"].ran["box_pairs/tiled"]
    assert_told(found, "ultralytics", "assign")
    assert CROWD in found.run.output and FAULTY in found.run.output
    assert "outside training" not in found.run.output and "outside training" in found.run.log


@pytest.mark.needs("torchvision")
def test_torchvisions_image_id():
    found = trained("torchvision.named_images")
    outcome, log = found.run["training"], found.run.log
    assert outcome.error is None and outcome.ran["match_boxes/tiled"], outcome.trace
    assert log.count("is protecting torchvision (") == 1
    assert re.findall(r"Images?: (.*? boxes\))", log) == [
        "image_id 4242 (5,000 boxes)",
        r"'image_id faulty\x1b[2J' (10,000 boxes)",
        "image_id 777 (4,500 boxes)",
    ]
    assert "\x1b" not in log and "image_id 700" not in log

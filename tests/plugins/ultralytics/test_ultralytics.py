"""The newest ultralytics: whole models, training, the command, forks and `status`."""

import importlib.metadata
import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged

pytestmark = [pytest.mark.needs("ultralytics", "linux"), pytest.mark.slow]


@pytest.fixture(scope="module")
def runs():
    return processes.stock_and_patched("ultralytics.models")


@pytest.mark.parametrize("case", ["yolo26", "autocast", "rotated", "pose", "segment", "epochs"])
def test_losses_gradients_and_weights_have_stocks_bits(runs, case):
    stock, patched = (run[case] for run in runs)
    assert_unchanged(stock, patched)
    assert patched.ran["box_pairs/tiled"] >= 2 and not stock.ran
    assert not patched.ran.starting_with("declined")


def test_yolo_train_gets_through_15000_boxes_under_a_cap_that_stops_stock(runs):
    stock, patched = (run["command_under_a_cap"] for run in runs)
    assert "can't allocate memory" in stock.error and "tal.py" in stock.trace
    assert patched.value is True, patched.trace
    assert runs[1].output.count("faulty.png (15,000 boxes)") == 1
    assert "calm.png (" not in runs[1].log


def test_a_call_passes_few_of_our_frames():
    run = processes.run_scenario("ultralytics.frames")
    assert (run["to_stock"].error, run["to_ours"].error) == (None, None)
    assert 0 < len(run["to_stock"].value) <= 10, run["to_stock"].value
    assert 0 < len(run["to_ours"].value) <= 12, run["to_ours"].value


@pytest.fixture(scope="module")
def short_of_memory():
    return processes.run_scenario("ultralytics.rescues")


@pytest.mark.parametrize(
    ("case", "logged"),
    [
        ("unknown_release", "used tritonsafe's own code"),
        ("own_rules", "ran the stock code in pieces"),
        ("many_pairs", "computed them in pieces"),
        ("many_pairs_of_a_pose", "computed them in pieces"),
        ("many_pairs_of_a_segment", "computed them in pieces"),
    ],
)
def test_rescues(short_of_memory, case, logged):
    outcome = short_of_memory[case]
    assert outcome.error is None, outcome.trace
    found, expected, details = outcome.value
    assert_same(found, expected)
    assert any(logged in detail for detail in details), details


_ROUNDS = "the stock code runs while it fits, because a rescue rounds differently"


def _status(**variables):
    shown = processes.python("-m", "tritonsafe", "status", "--json", **variables).stdout
    (plugin,) = (x for x in json.loads(shown)["plugins"] if x["name"] == "ultralytics")
    (verdict,) = (x for x in json.loads(shown)["verdicts"] if x["framework"] == "ultralytics")
    return [(x["tier"], x["detail"]) for x in plugin["patches"] if x["tier"]], verdict


def test_status_gives_the_tier_and_the_verdict(tmp_path):
    quick = "mmdet,torchvision,sam"
    tiers, verdict = _status(TRITONSAFE_DISABLE=f"{quick},nms_rotated")  # another release's
    assert tiers == [("fast", ""), ("rescue", _ROUNDS), *[("fast", "")] * 6]
    assert (verdict["verdict"], verdict["reasons"]) == ("protected", [])
    assert verdict["packages"] == {"ultralytics": importlib.metadata.version("ultralytics")}
    installed = Path(importlib.util.find_spec("ultralytics").origin).parent
    source = shutil.copytree(installed, tmp_path / "ultralytics") / "utils" / "tal.py"
    source.write_text(
        source.read_text(encoding="utf-8").replace("> eps", ">= eps"), encoding="utf-8"
    )
    tiers, verdict = _status(PYTHONPATH=tmp_path, TRITONSAFE_DISABLE=f"{quick},TorchNMS.fast_nms")
    assert tiers[0][0] == "rescue" and "TaskAlignedAssigner.select_candidates_in_gts" in tiers[0][1]
    gap, note = verdict["reasons"]
    assert verdict["verdict"] == "partly protected" and gap.startswith(
        "No protection in TorchNMS.fast_nms"
    )
    assert note.startswith("TaskAlignedAssigner._forward is still rescued, but has no fast path")

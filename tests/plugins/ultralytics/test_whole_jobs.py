"""Whole jobs, from files to metrics and predictions: where stock fits, and where it does not."""

import functools
import os

import pytest

from support import memory, processes
from support.compare import assert_unchanged

pytestmark = [pytest.mark.needs("ultralytics", "linux"), pytest.mark.slow]

#: The commands that stock cannot finish, and some of the repairs that finish them.
YOLO = {
    "detect": ("train val", "assign match_predictions confusion_matrix"),
    "segment": (
        "train val predict",
        "mask_loss polygon_masks match_predictions process_mask draw_masks",
    ),
    "pose": ("train val", "assign match_predictions"),
    "obb": ("train val predict", "assign nms"),
}
#: Their repairs are among those of the others, or in test_heads.py.
RARER = "pose", "obb"
YOLO = {x: row for x, row in YOLO.items() if x not in RARER or os.environ.get("TEST_FULL_SIZE")}

TASKS = [pytest.param(x, marks=pytest.mark.full_size) if x in RARER else x for x in YOLO]

#: The ordinary ones go first, so that no import comes under a cap.
YOLO_CASES = [f"{kind}_{task}" for kind in ("ordinary", "crowded") for task in YOLO]


@functools.lru_cache(maxsize=None)
def runs(*cases):
    return processes.stock_and_patched("ultralytics.whole_jobs", *cases, **memory.STRICT)


@pytest.mark.parametrize("task", TASKS)
def test_yolo_has_stocks_weights_metrics_and_predictions(task):
    both = runs(*YOLO_CASES)
    stock, patched = (run[f"ordinary_{task}"] for run in both)
    assert_unchanged(stock, patched)
    assert patched.ran["ConfusionMatrix.process_batch"]
    assert bool(patched.ran["polygons2masks_overlap"]) == (task == "segment")


@pytest.mark.parametrize("task", TASKS)
def test_yolo_gets_through_5000_objects_under_a_cap(task):
    both = runs(*YOLO_CASES)
    stock, patched = (run[f"crowded_{task}"] for run in both)
    dying, repairs = (x.split() for x in YOLO[task])
    assert [mode for mode, ended in stock.value.items() if not ended] == dying
    assert patched.value == {"train": True, "val": True, "predict": True}, patched.trace
    assert all(patched.ran[f"repaired {op}"] for op in repairs), patched.ran
    assert (
        f"{task}/images/crowd.png (5,000 boxes)" in both[1].log and "calm.png (" not in both[1].log
    )


def test_the_warning_comes_before_a_workers_rescue_which_names_its_image():
    stock, patched = runs("worker")
    assert stock["worker"].value == "out of memory"
    assert patched["worker"].value == 15_000
    before, after = patched.log.split("the data set has been built")
    assert "faulty.png (15,000 boxes). The labels may be faulty" in before
    (line,) = (x for x in after.splitlines() if "repaired polygon_masks" in x)
    assert line.endswith("faulty.png (15,000 boxes)")

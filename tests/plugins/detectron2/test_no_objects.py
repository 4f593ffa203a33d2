"""Batches with no objects. docs/codebases.md lists the failures that the sweeps expect."""

import os

import pytest

from plugins.common import no_objects
from support import processes

pytestmark = pytest.mark.needs("detectron2")

needs_checkout = pytest.mark.skipif(
    "DETECTRON2_CHECKOUT" not in os.environ,
    reason="set DETECTRON2_CHECKOUT to the clone that is installed, and install av and timm",
)

NONE = ["none", "nothing proposed"]
NO_LIST = "expected a non-empty list of Tensors"

#: For each case: the batches that stock fails on, its error, our repairs, and the losses of zero.
MENDED = {
    "point_rend": (NONE, NO_LIST, {"cat": 2}, ["loss_mask", "loss_mask_point"]),
    "implicit_point_rend": (
        NONE,
        NO_LIST,
        {"cat": 2, "mean": 2},
        ["loss_l2", "loss_mask_point"],
    ),
    "COCO-Detection/fcos_R_50_FPN_1x": (
        ["one empty", *NONE],
        "Expected reduction dim 1 to have non-zero size",
        {"max": 3},
        ["loss_fcos_loc", "loss_fcos_ctr"],
    ),
    "panoptic_with_no_label": (
        NONE,
        "not finite: ['loss_sem_seg']",
        {"mean": 2},
        ["loss_sem_seg"],
    ),
    "Misc/mask_rcnn_R_50_FPN_3x_syncbn": (
        NONE,
        "SyncBatchNorm does not support empty inputs",
        {"batch_norm": 12},
        ["loss_mask"],
    ),
}


@pytest.fixture(scope="module")
def runs():
    return processes.stock_and_patched("detectron2.no_objects", *MENDED)


@pytest.mark.parametrize("case", MENDED)
def test_only_the_background_is_learnt(runs, case):
    *fault, zeros = MENDED[case]
    found = no_objects.assert_mended(runs, case, *fault)
    losses = found["none"]["losses"]
    assert losses.keys() == found["objects"]["losses"].keys()
    assert [losses[name] for name in zeros] == [0] * len(zeros)
    assert all(found["one empty"]["losses"][name] > 0 for name in zeros)
    assert all(loss > 0 for name, loss in losses.items() if name.endswith("cls"))


def test_every_patch_applies(runs):
    rows = [x for x in runs[1]["patches"] if x["target"].startswith("detectron2")]
    assert {x["state"] for x in rows} == {"applied"}


@pytest.mark.extra
def test_every_family():
    failed = no_objects.sweep("detectron2.no_objects")
    assert {case: list(batches) for case, batches in failed.items()} == {"naive_sync_norm": NONE}
    assert "does not support zero batch size" in failed["naive_sync_norm"]["none"]


@needs_checkout
@pytest.mark.extra
def test_densepose_and_point_sup():
    runs = processes.stock_and_patched("detectron2.projects", "densepose", "implicit_point_sup")
    no_objects.assert_mended(runs, "implicit_point_sup", NONE, NO_LIST, {"cat": 2, "mean": 2})
    found = no_objects.assert_mended(
        runs, "densepose", ["one empty", *NONE], "Error", {"targets": 3}
    )
    names = [name for name in found["objects"]["losses"] if "densepose" in name]
    assert [found["none"]["losses"][name] for name in names] == [0] * 4
    assert found["one empty"]["losses"]["loss_densepose_S"] > 0


@needs_checkout
@pytest.mark.extra
def test_every_other_project():
    assert no_objects.sweep("detectron2.projects") == {}

"""The estimates of memory, beside measured runs of the real frameworks."""

import functools
import math

import numpy as np
import pytest
import torch

import tritonsafe
from plugins.common.scenarios.estimates import BATCHES, crowded
from plugins.common.scenarios.step_estimates import COUNTS, DETR, MASKED
from support import pairs, processes
from tritonsafe._settings import Settings
from tritonsafe_plugins import estimates
from tritonsafe_plugins.estimates import peaks
from tritonsafe_plugins.estimates.peaks import Grid

FAMILIES = {
    ("ultralytics", "detect"): "ultralytics YOLO",
    ("ultralytics", "rotated"): "ultralytics YOLO OBB",
    ("super_gradients", "yolo_nas"): "YOLO-NAS",
    ("yolox", "yolox"): "YOLOX, mmdet SimOTA",
    ("mmdet", "sim_ota"): "YOLOX, mmdet SimOTA",
    ("mmdet", "rtmdet"): "RTMDet",
    ("mmdet", "atss"): "ATSS",
    ("mmdet", "tood"): "TOOD",
    ("mmdet", "fcos"): "mmdet FCOS",
    ("mmdet", "rpn"): "torchvision, mmdet R-CNN",
    ("mmdet", "retinanet"): "torchvision, mmdet RetinaNet",
    ("torchvision", "fcos"): "torchvision FCOS",
    ("torchvision", "rpn"): "torchvision, mmdet R-CNN",
    ("torchvision", "retinanet"): "torchvision, mmdet RetinaNet",
    ("detectron2", "rpn"): "detectron2 R-CNN",
    ("detectron2", "retinanet"): "detectron2 RetinaNet",
}


def each(batches):
    cases = [
        pytest.param(framework, model, name, marks=pytest.mark.needs(framework, "linux"))
        for framework, model in FAMILIES
        for name in batches(model)
    ]
    return pytest.mark.parametrize(("framework", "model", "name"), cases)


@functools.lru_cache(maxsize=None)
def run(framework, module="common.estimates"):
    """With this threshold glibc gives back each tensor as it is freed, so only live ones count.

    The huge pages that other tests use would hold a few MB before the measurement starts.
    """
    malloc = {"MALLOC_MMAP_THRESHOLD_": 2**16, "GLIBC_TUNABLES": ""}
    return processes.run_scenario(module, framework, **malloc)[framework]


@pytest.mark.needs("linux")
def test_a_measured_peak_has_no_freed_tensor_in_it():
    assert run("hole").value == pytest.approx(50e6, rel=0.1)


def estimated_and_measured(framework, model, name):
    batch, outcome = BATCHES[name], run(framework)
    assert outcome.error is None, outcome.trace
    images = [batch.boxes(number).numpy() for number in range(len(batch.counts))]
    rows = estimates.for_batch(images, batch.size, batch.classes, rotated=model == "rotated")
    estimate = next(x for x in rows if x.family == FAMILIES[framework, model])
    return (estimate, *outcome.value[model, name])


@pytest.mark.slow
@each(crowded)
def test_each_estimate_is_within_30_percent_of_a_measured_run(framework, model, name):
    estimate, (stock, ours_ran_as_stock), (ours, ours_ran) = estimated_and_measured(
        framework, model, name
    )
    assert ours_ran and not ours_ran_as_stock
    assert estimate.stock == pytest.approx(stock, rel=0.3)
    assert estimate.ours == pytest.approx(ours, rel=0.3)


@pytest.mark.slow
@each(lambda model: ["two"])
def test_a_few_boxes_need_no_more_than_in_stock(framework, model, name):
    estimate, (stock, _), (ours, _) = estimated_and_measured(framework, model, name)
    assert estimate.ours <= estimate.stock
    assert estimate.ours == pytest.approx(min(stock, ours), rel=0.3, abs=5e6)


def measured_steps(case):
    outcome = run(case, "common.step_estimates")
    assert outcome.error is None, outcome.trace
    return outcome.value


def training(counts, size=640, has_masks=False):
    """The steps for images of 400 x 300 pixels."""
    batch = BATCHES["many"]._replace(counts=counts)
    images = [estimates.Sample(batch.boxes(n).numpy(), 400, 300) for n in range(len(counts))]
    split = estimates.Split(images, images[-1], 80, has_masks=has_masks)
    return {(x.family, x.step): x for x in estimates.for_training(split, len(counts), size)}


@pytest.mark.slow
@pytest.mark.needs("ultralytics", "linux")
def test_the_steps_with_masks_are_within_30_percent():
    estimated = {}
    for name, batch in MASKED.items():
        images = [batch.boxes(n).numpy().T * batch.size for n in range(len(batch.counts))]
        grid = Grid(batch.size, (8, 16, 32))
        needs = peaks.yolo_mask_losses(images, grid, (batch.size // 4) ** 2)
        estimated["yolo11n", name], estimated["yolo26n", name] = needs
    steps = training((100,), has_masks=True)  # a mosaic of 400
    estimated["loader"] = steps["ultralytics YOLO", "a loader's masks"].stock
    estimated["resizing"] = steps["torchvision Mask R-CNN", "resizing masks"].stock
    assert estimated == pytest.approx(measured_steps("masks"), rel=0.3)


@pytest.mark.slow
@pytest.mark.needs("transformers", "rfdetr", "linux")
@pytest.mark.parametrize("name", DETR)
@pytest.mark.parametrize(
    "row", [("RT-DETR, D-FINE", "matching and losses"), ("rfdetr", "matching")]
)
def test_the_detrs_steps_are_within_30_percent(row, name):
    step = training(DETR[name])[row]
    measured = measured_steps("detr")[row[0], name]
    assert (step.stock, step.ours) == pytest.approx(measured, rel=0.3, abs=5e6)


@pytest.mark.slow
@pytest.mark.needs("ultralytics")
def test_the_mosaic_is_about_the_fullest_that_a_run_meets():
    step = training((COUNTS[0], sorted(COUNTS)[-5]))["ultralytics YOLO", "assigner"]
    assert step.boxes == pytest.approx(measured_steps("mosaics"), rel=0.3)


def test_every_row_is_measured():
    rows = {x.family for rotated in (False, True) for x in estimates.for_batch([], 640, 1, rotated)}
    assert rows == set(FAMILIES.values())


def test_torch_is_not_imported():
    code = (
        "import sys, numpy; from tritonsafe_plugins.estimates import for_batch; "
        "for_batch([numpy.ones((99, 4))], 640, 80); assert 'torch' not in sys.modules"
    )
    processes.python("-c", code)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "box", [None, (0.5, 0.5, 0.5, 0.5), (0.9, 0.9, 0.1, 0.1), (2, 2, 3, 3), (-1e300, 0, 1e300, 1)]
)
def test_empty_images_and_odd_boxes(box):
    image = np.zeros((0, 4)) if box is None else np.tile(np.array(box, float), (500, 1))
    for _, stock, ours in estimates.for_batch([image, image[:0]], 333, 80):
        assert min(stock, ours) >= 0 and math.isfinite(stock + ours)
        assert box or ours == stock


def test_only_a_padded_batch_pays_for_an_empty_image():
    image = BATCHES["many"].boxes(0).numpy()
    alone, padded = (estimates.for_batch(x, 640, 80) for x in ([image], [image[:0], image]))
    grown = {a.family: b.stock / a.stock for a, b in zip(alone, padded) if a != b}
    assert grown == {"ultralytics YOLO": 2, "YOLO-NAS": 2}


@pytest.mark.parametrize("reach", [0, 2.5])
def test_a_grid_counts_the_pairs_that_box_pairs_lists(reach):
    """Some boxes are out of frame, and some edges pass through points."""
    boxes = (BATCHES["many"].boxes(0) * 400 - 40).round()
    points, strides = pairs.grid(320)
    half = reach * strides[:, None]
    _, point = tritonsafe.box_pairs(boxes, torch.cat([points - half, points + half], 1))
    grid, corners = Grid(320, (8, 16, 32)), boxes.numpy().T
    assert grid.depths(corners, reach).tolist() == point.bincount(minlength=len(points)).tolist()
    assert grid.pairs(corners, reach) == len(point)


def test_the_estimates_assume_the_default_scratch():
    assert Settings().scratch == peaks.SCRATCH

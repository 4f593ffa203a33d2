"""Each step around the assigner, from the loader to prediction, in the real frameworks."""

import functools
import importlib.metadata
import json
import re

import numpy as np
import pytest
import torch

from support import memory, processes
from support.compare import assert_same

pytestmark = pytest.mark.needs("linux")

NO_MEMORY, ABSENT = "out of memory", "absent"

#: For each framework and case, the repairs that it takes.
RESCUES = {
    "ultralytics": {
        "overlap_mask": "polygon_masks",
        "each_mask": "polygon_masks",
        "copy_paste": "bbox_ioa",
        "segment_assigner": "object_masks assign",
        "boxes": "match_predictions",
        "rotated_boxes": "match_predictions",
        "poses": "match_predictions",
        "masks": "match_predictions",
        "confusion": "confusion_matrix",
        "rotated_confusion": "confusion_matrix",
        "iou": "box_iou",
        "saved_masks": "scale_preds",
        "plot": "plot_masks",
        "process_mask": "process_mask",
        "retina_masks": "process_mask_native",
        "drawing": "draw_masks",
    },
    "torchvision": {
        "resizing": "_resize_image_and_masks",
        "projecting": "project_masks_on_boxes",
        "pasting": "paste_masks_in_image",
    },
    "detectron2": {"targets": "crop_and_resize"},
    "mmdet": {
        "rescaling": "rescale",
        "resizing": "resize",
        "padding": "pad",
        "flipping": "flip",
        "choosing": "__getitem__",
        "targets": "crop_and_resize",
        "pasting": "_do_paste_mask",
        "rtmdet": "upsample_masks",
        "solov2": "upsample_masks",
    },
    "segment_anything": {"sam": "predict_torch", "sam2": "_predict"},
    "transformers": {
        "sam": "post_process_masks",
        "sam2": "post_process_masks",
        "mask2former_instances": "upsample_masks",
        "maskformer_instances": "upsample_masks",
        "mask2former": "loss_masks",
        "maskformer": "loss_masks",
    },
    "rfdetr": {"4k": "upsample_masks"},
}

#: The first release of ultralytics that has a step, and the first that no longer needs a rescue.
ULTRALYTICS = {
    "poses": ("8.0.66", "9"),
    "drawing": ("8.0.79", "9"),
    "rotated_boxes": ("8.0.235", "9"),
    "rotated_confusion": ("8.1.16", "9"),
    "process_mask": ("8.3.217", "9"),
    "saved_masks": ("8.3.229", "9"),
    "segment_assigner": ("8.4.180", "9"),
    "retina_masks": ("8", "8.4.83"),
}


def numbers(version):
    return [int(x) for x in re.findall(r"\d+", version)]


def release(package):
    return numbers(importlib.metadata.version(package))


def is_absent(framework, case):
    if framework == "ultralytics":
        first, end = map(numbers, ULTRALYTICS.get(case, ("8", "9")))
        return not first <= release(framework) < end
    is_mmdet_2 = framework == "mmdet" and __import__("mmdet").__version__[0] == "2"
    return is_mmdet_2 and case in ("rtmdet", "solov2", "too_many_masks")


@functools.lru_cache(maxsize=None)
def runs(framework):
    name = {
        "segment_anything": "sam.stages",
        "transformers": "detr.stages_transformers",
        "rfdetr": "detr.stages_rfdetr",
    }.get(framework, f"{framework}.stages")
    # A mask that one case frees must go back to the system, or the next case's cap would be looser.
    strict = {**memory.STRICT, "MALLOC_MMAP_THRESHOLD_": 2**17}
    return processes.stock_and_patched(name, TRITONSAFE_SCRATCH_MB=16, **strict)


def each(rows):
    return [
        pytest.param(
            *row,
            marks=pytest.mark.needs(row[0], *["sam2"] * (row[0] == "segment_anything")),
            id="-".join(row[:2]),
        )
        for row in rows
    ]


@pytest.mark.parametrize(
    ("framework", "case", "repairs"),
    each((name, *row) for name, rows in RESCUES.items() for row in rows.items()),
)
def test_a_step_that_does_not_fit_has_stocks_result(framework, case, repairs):
    stock, patched = (run[case] for run in runs(framework))
    assert (stock.error, patched.error) == (None, None), stock.trace + patched.trace
    if is_absent(framework, case):
        assert stock.value == ABSENT
        return
    (failure, expected), (rescued, untouched) = stock.value, patched.value
    assert failure == NO_MEMORY
    assert_same(untouched, expected)
    if isinstance(expected, torch.Tensor):  # areas, of masks that round by the number of rows
        assert expected.any() and (rescued - expected).abs().max() <= 1e-4 * expected.max()
    else:
        assert_same(rescued, expected)
    assert all(patched.ran[f"repaired {op}"] for op in repairs.split()), patched.ran
    assert patched.random == stock.random


@pytest.mark.parametrize(
    ("framework", "image", "setting"),
    each(
        [
            ("ultralytics", "crowd.png", "max_det"),
            ("torchvision", "image_id 42", "min_size"),
            ("detectron2", "crowd.png", "TEST.DETECTIONS_PER_IMAGE"),
            ("mmdet", "crowd.png", "max_per_img"),
        ]
    ),
)
def test_a_result_that_cannot_fit_names_the_image_and_the_setting(framework, image, setting):
    stock, patched = (run["too_many_masks"] for run in runs(framework))
    if is_absent(framework, "too_many_masks"):
        assert stock.value == ABSENT
        return
    assert stock.value == NO_MEMORY
    assert re.search(
        rf"memory.*\s+tritonsafe: the result itself does not fit: .*{image}.*{setting}",
        patched.error,
    )


@pytest.mark.needs("dispatch_modes")
@pytest.mark.parametrize(
    ("framework", "cases"),
    each(
        [
            ("ultralytics", "boxes masks confusion process_mask drawing"),
            ("torchvision", "resizing projecting pasting"),
        ]
    ),
)
def test_a_step_that_fits_has_stocks_launches_and_syncs(framework, cases):
    cases = [case for case in cases.split() if not is_absent(framework, case)]
    stock, patched = processes.stock_and_patched(f"{framework}.stages", *cases, TEST_COSTS="fits")
    for case in cases:
        assert patched[case].value == stock[case].value and stock[case].value[0][0], case


@pytest.mark.needs("ultralytics")
def test_polygons_have_stocks_masks_by_our_code():
    stock, patched = (run["hard_polygons"] for run in runs("ultralytics"))
    assert_same(patched.value, stock.value)
    own = [
        x for x in runs("ultralytics")[1]["patches"] if "polygons2" in x["target"] and x["calls"]
    ]
    assert [x["tier"] for x in own] == ["fast"] * 2
    assert not [name for name in patched.ran if name.startswith(("declined", "repaired"))]


@pytest.mark.needs("ultralytics")
def test_256_polygons():
    stock, patched = (run["256_polygons"] for run in runs("ultralytics"))
    overflows = release("ultralytics") < [8, 3, 5] and release("numpy") >= [2]
    assert patched.error is None and patched.value.max() > 255, patched.trace
    assert ("OverflowError" in (stock.error or "")) == overflows
    assert patched.ran["repaired polygon_masks"] == overflows


@pytest.mark.parametrize("framework", each([("detectron2",), ("mmdet",)]))
def test_the_warning_comes_as_the_data_set_is_built(framework):
    stock, patched = runs(framework)
    assert patched["warning"].value == stock["warning"].value == 2
    assert "faulty.png (15,000 boxes). The labels may be faulty" in patched.log
    assert "calm.png" not in patched.log


@pytest.mark.needs("detectron2")
def test_detectron2_reads_polygons_with_a_numpy_that_has_no_bool():
    stock, patched = (run["polygons"] for run in runs("detectron2"))
    assert patched.value == ([True], 12)
    assert bool(stock.error) == bool(patched.ran["repaired numpy.bool"]) == ("bool" not in dir(np))


@pytest.mark.parametrize("framework", each([("torchvision",), ("transformers",)]))
def test_empty_lists_are_no_objects(framework):
    stock, patched = runs(framework)
    refused = stock["empty_lists"]
    assert refused.error or all("Expected target boxes" in x for x in refused.value)
    assert not any(isinstance(x, str) for x in stock["no_rows"].value)
    assert_same(patched["no_rows"].value, stock["no_rows"].value)
    assert_same(patched["empty_lists"].value, stock["no_rows"].value)
    assert patched["empty_lists"].ran["repaired targets"]
    assert not patched["no_rows"].ran["repaired targets"]


@pytest.mark.needs("torchvision")
def test_empty_targets_that_stock_takes_are_no_repair():
    stock, patched = (run["odd_shapes_that_stock_takes"] for run in runs("torchvision"))
    assert stock.error is None and not any(isinstance(x, str) for x in stock.value)
    assert_same(patched.value, stock.value)
    assert not patched.ran["repaired targets"]


@pytest.mark.needs("torchvision")
def test_a_box_of_no_width_still_raises_and_is_named():
    stock, patched = (run["no_width"].error for run in runs("torchvision"))
    assert "positive height and width" in stock and "image_id" not in stock
    assert "positive height and width" in patched and "image_id 42." in patched


@pytest.mark.needs("torchvision")
def test_a_blank_mask_has_a_box_of_zeros():
    stock, patched = (run["blank_mask"] for run in runs("torchvision"))
    assert patched.value == [[1, 2, 4, 6], [0, 0, 0, 0], [3, 3, 3, 3]], patched.trace
    is_old = release("torchvision") < [0, 26]
    assert bool(stock.error) == bool(patched.ran["repaired masks_to_boxes"]) == is_old


@pytest.mark.needs("transformers", "rfdetr", "doclayout_yolo")
def test_status_does_not_call_a_codebase_protected_for_its_post_processing():
    others = {"TRITONSAFE_DISABLE": "mmdet,ultralytics,sam,torchvision"}
    shown = processes.python("-m", "tritonsafe", "status", "--json", check=False, **others).stdout
    verdicts = {x["framework"]: (x["verdict"], x["reasons"]) for x in json.loads(shown)["verdicts"]}
    assert verdicts["transformers"] == verdicts["rfdetr"] == ("protected", [])
    verdict, (reason,) = verdicts["doclayout-yolo"]
    assert verdict == "partly protected" and "tritonsafe has no patch for this code" in reason

"""Which batches are estimated. tests/plugins/common/test_estimates.py holds the figures to real runs."""

import sys

import pytest

from scan import samples


def boxes(count):
    return [(0, n % 180, n // 180, n % 180 + 20, n // 180 + 20) for n in range(count)]


SCENE = {"crowd": boxes(400), **{f"{n}": boxes(10) for n in range(39)}}


def steps(split):
    return {(x["family"], x["step"], x["stage"]): x for x in split["estimates"]}


def batch(step):
    return step["images"], step["mosaic"], step["most_boxes"]


def test_training_has_mosaics_and_validation_twice_the_batch(write, scan):
    write({f"{name}.json": samples.coco_document(SCENE) for name in ("train", "val", "all")})
    report = scan(".", "--batch", 8)
    either, train, val = map(steps, report["splits"])
    yolo, rcnn = ("ultralytics YOLO", "assigner"), ("detectron2 R-CNN", "assigner", "training")
    assert batch(train[(*yolo, "training")]) == (8, True, 820) and batch(train[rcnn]) == (
        8,
        False,
        400,
    )
    assert list(map(batch, val.values())) == [(16, False, 400)] and either == {**train, **val}
    plain = report["splits"][1]["worst_batch"]["memory"][0]["stock_bytes"]
    assert train[(*yolo, "training")]["stock_bytes"] == pytest.approx(plain * 820 / 400)
    assert val[(*yolo, "validation")]["stock_bytes"] == 2 * plain
    assert {step for _, step, _ in train} == {
        "assigner",
        "matching",
        "matching and losses",
        "decoder",
    }


def test_rotated_boxes_are_validated_in_the_same_batch(write, scan):
    write(samples.yolo_rotated(SCENE))
    found = steps(scan(".", "--batch", 8)["splits"][0])
    assert batch(found["ultralytics YOLO OBB", "assigner", "validation"]) == (8, False, 400)


@pytest.mark.parametrize("writer", [samples.yolo, samples.yolo_polygons])
def test_only_polygons_have_masks(writer, write, scan):
    write(writer(SCENE))
    masks = {
        x["step"]: x["stock_bytes"]
        for x in scan(".")["splits"][0]["estimates"]
        if x["stage"] == "training" and "mask" in x["step"]
    }
    if writer is samples.yolo:
        assert not masks
    else:
        assert set(masks) == {"a loader's masks", "mask loss", "resizing masks"}
        assert masks["a loader's masks"] == 12 * 820 * 160**2


def test_copies_cost_nothing_in_ultralytics(write, scan):
    splits = []
    for count in (1, 15_000):
        write(samples.yolo({"a": boxes(1) * count}))
        splits += scan(".")["splits"]
    one, copies = ([x["stock_bytes"] for x in split["worst_batch"]["memory"]] for split in splits)
    assert copies[0] == one[0] and copies[1] > 100 * one[1]
    one, copies = (
        [x for x in split["estimates"] if "ultralytics" in x["family"]] for split in splits
    )
    assert one == copies and samples.loaded(splits[1]) == {"ultralytics": (1, 1)}


def test_installed_frameworks_come_first(write, scan, run, tmp_path, monkeypatch):
    write({**samples.coco(SCENE), ".site/detectron2.py": "raise SystemExit"})
    for name in (
        "ultralytics",
        "super_gradients",
        "yolox",
        "mmdet",
        "torchvision",
        "transformers",
        "rfdetr",
    ):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "detectron2", raising=False)
    monkeypatch.syspath_prepend(tmp_path / ".site")
    rows = [(x["family"], x["installed"]) for x in scan(".")["splits"][0]["estimates"]]
    assert rows[:3] == [
        ("detectron2 R-CNN", True),
        ("detectron2 RetinaNet", True),
        ("ultralytics YOLO", False),
    ]
    assert "with tritonsafe\n  * detectron2 R-CNN: assigner " in run(".").out


@pytest.mark.parametrize(
    ("writer", "shown"),
    [
        (samples.yolo, {"ultralytics YOLO", "max_det of"}),
        (samples.dota, {"ultralytics YOLO", "max_det of", "RTMDet"}),
        (samples.coco, {"RTMDet", "D-FINE", "COCO's 100", "300 queries"}),
        (samples.voc, {"RTMDet", "D-FINE", "COCO's 100", "300 queries"}),
    ],
)
def test_the_text_has_the_formats_own_frameworks(writer, shown, write, run, scan):
    every = {"ultralytics YOLO", "max_det of", "RTMDet", "D-FINE", "COCO's 100", "300 queries"}
    write(writer({"crowd": boxes(301)}))
    usual, whole = run(".").out, run(".", "--all-frameworks").out
    assert {words for words in every if words in usual} == shown
    assert all(words in whole for words in every)
    assert "--all-frameworks" in usual and "--all-frameworks" not in whole
    (split,) = scan(".")["splits"]
    assert len(split["caps"]) == 3 and all(step["family"] in whole for step in split["estimates"])
    assert {"ultralytics", "mmdet"} < {x for step in split["estimates"] for x in step["frameworks"]}


def test_only_queries_cap_a_training_split(write, run, scan):
    write(samples.yolo({"crowd": boxes(301)}))
    write({"data.yaml": "train: images\nval: images\nnames: [a]"})
    train, val = run("data.yaml", "--all-frameworks").out.split("\nval: ")
    assert train.count("  Over ") == 1 and "300 queries" in train
    assert val.count("  Over ") == 3
    assert [len(split["caps"]) for split in scan("data.yaml")["splits"]] == [3, 3]

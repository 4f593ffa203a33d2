"""Whole samples from the loader, and its steps on input that it would not make itself."""

import collections
import functools
import sys
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch

from plugins.common.scenarios.helpers import digest, yolo_module
from plugins.ultralytics.scenarios import outlines
from plugins.ultralytics.scenarios.outlines import exactly, resampled, warped

MIXED = {"copy_paste": 0.5, "mixup": 0.5, "flipud": 0.5}
TILTED = {"degrees": 40, "shear": 10, "perspective": 0.001}

#: For each case: the labels, and the settings that are not the defaults.
SAMPLES = {
    "default": ("polygons", {"imgsz": 448}),
    "mixed": ("polygons", MIXED),
    "tilted": ("polygons", {**TILTED, "mask_ratio": 1}),
    "each_mask": ("polygons", {"overlap_mask": False, "mask_ratio": 3}),
    "rect": ("polygons", {"rect": True, "flipud": 0.5, "imgsz": 512}),
    "validation": ("polygons", {"mode": "val", "imgsz": 512}),
    "detection": ("polygons", {"task": "detect", **MIXED}),
    "long": ("long", {**MIXED, **TILTED}),
    "rotated": ("rotated", {"task": "obb", "degrees": 40}),
    "pose": ("pose", {"task": "pose", **TILTED}),
    "boxes": ("boxes", {"task": "detect"}),
    "no_objects": ("nothing", {}),
}


def counted(case):
    """Adds how often each of our implementations gave a result, which a patch's calls do not say."""

    @functools.wraps(case)
    def run():
        yolo_module("data")
        ran, running = collections.Counter(), sys.modules.get("tritonsafe._patches.runner.running")
        if running is None:
            return case(), ran

        def run_fast(implementation, state, stock=running.run_fast):
            result = stock(implementation, state)
            ran[implementation.function.__name__] += result is not running.FAILED
            return result

        with mock.patch.object(running, "run_fast", run_fast):
            return case(), +ran

    return run


def _label(kind, chance, index):
    """Every so often a polygon is a dot, a line, the whole image, or has 1,000 corners or more."""
    centre, radius = chance.uniform(0, 1, 2), np.exp(chance.uniform(-5, -1))
    corners = {"long": [999, 9, 1000, 30, 1001, 5, 7, 4, 1400][index % 9], "rotated": 4}.get(
        kind, 3 + index % 40
    )
    angle = np.linspace(0, 2 * np.pi, corners, endpoint=False) + chance.uniform(0, 6)
    waves = 1 if kind == "rotated" else chance.uniform(0.5, 1, (corners, 1))
    points = (centre + radius * waves * np.stack([np.cos(angle), np.sin(angle)], 1)).clip(0, 1)
    if kind in ("boxes", "pose"):
        box = [*(points.min(0) + points.max(0)) / 2, *np.ptp(points, axis=0)]
        return [*box, *points[:3].ravel()] if kind == "pose" else box
    if index % 13 == 5:
        points[:, : 1 + index % 2] = centre[0]
    return [0, 0, 1, 0, 1, 1, 0, 1] if index == 7 else points.ravel()


@functools.lru_cache(maxsize=None)
def _images(kind):
    chance, root = np.random.default_rng(0), Path(kind).resolve()
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    counts = {"nothing": (0, 0), "long": (12, 9, 4, 1)}.get(kind, (150, 0, 2, 70, 9, 100))
    for number, count in enumerate(counts):
        image = chance.integers(256, size=(*chance.integers(90, 120, 2), 3), dtype=np.uint8)
        cv2.imwrite(str(root / f"images/{number}.png"), image)
        rows = ([index % 3, *_label(kind, chance, index)] for index in range(count))
        lines = (" ".join(f"{x:.6g}" for x in row) for row in rows)
        (root / f"labels/{number}.txt").write_text("\n".join(lines))
    return str(root / "images")


def _data_set(kind, settings):
    config = yolo_module("cfg").get_cfg(overrides={"task": "segment", "imgsz": 160, **settings})
    data = {"names": dict(enumerate("abc")), "nc": 3, "channels": 3}
    if kind == "pose":
        data.update(kpt_shape=(3, 2), flip_idx=[0, 2, 1])
    build = yolo_module("data.build").build_yolo_dataset
    data_set = build(config, _images(kind), 2, data, mode=config.mode, rect=config.mode == "val")
    assert len(data_set) == len(list(Path(_images(kind)).iterdir())), "it has refused some labels"
    return data_set


def _summary(sample):
    return {
        key: (x.dtype, x.shape, x.stride(), digest([x]))
        for key, x in sample.items()
        if torch.is_tensor(x)
    }


def _samples(kind, settings):
    data_set = _data_set(kind, settings)
    return [_summary(data_set[index % len(data_set)]) for index in range(12)]


for _name, _arguments in SAMPLES.items():
    globals()[f"case_{_name}"] = counted(functools.partial(_samples, *_arguments))


def case_workers():
    data_set = _data_set("polygons", MIXED)
    loader = torch.utils.data.DataLoader(
        data_set,
        batch_size=2,
        num_workers=1,
        worker_init_fn=yolo_module("data.build").seed_worker,
        collate_fn=lambda samples: (data_set.collate_fn(samples), counted(lambda: data_set[0])()),
    )
    return [([_summary(batch), _summary(last)], ran) for batch, (last, ran) in loader]


case_resampling = counted(outlines.case_resampling)
case_warping = counted(outlines.case_warping)


def _or_error(function, *arguments):
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    except Exception as error:
        return repr(error)


def _with_one(value):
    polygons = np.random.default_rng(0).uniform(-9, 99, (20, 6, 2)).astype(np.float32)
    polygons[3, 2] = value
    return polygons


@counted
def case_odd_corners():
    return [_or_error(resampled, _with_one(x), 50) for x in (np.nan, np.inf, -0.0, 3e38)]


@counted
def case_drawing_nan():
    polygons = np.random.default_rng(0).uniform(-9, 80, (20, 6, 2)).astype(np.float32)
    polygons[::4, 2, 0] = np.nan  # with a y of NaN, OpenCV walks 2^31 rows
    with np.errstate(all="ignore"):
        return yolo_module("data.utils").polygons2masks((64, 72), polygons, 1, 4)


@counted
def case_not_for_us():
    usual, same = _with_one(1), np.eye(3, dtype=np.float32)
    lists = [
        usual.astype(int),
        usual.tolist(),
        usual[:, :0],
        usual[..., :1],
        usual.reshape(20, -1),
        usual[:3],
    ]
    calls = [
        *((_with_one(x), same) for x in (np.nan, np.inf)),
        (_with_one(0), -same),  # it gives -0.0
        (usual, same * 0),
        (usual, same[:2]),
        (usual.astype(int), same),
        (usual[:, :0], same),
        (usual[:0], same),
        (usual, same, (40.5, 30)),
        (usual, same, (0, 0)),
    ]
    found = [_or_error(resampled, x, 50) for x in lists]
    found += [_or_error(resampled, usual, length) for length in (0, -1, 2.5)]
    return found + [_or_error(warped, *call) for call in calls]


@counted
def case_forks():
    """Its boxes are a pixel further on."""
    augment, same = yolo_module("data.augment"), np.eye(3, dtype=np.float32)
    box_of = augment.segment2box
    with mock.patch.object(augment, "segment2box", lambda *x: box_of(*x) + 1):
        return warped(_with_one(1), same)


@counted
def case_clipping():
    chance, found = np.random.default_rng(0), []
    for value, side in ((1, 200), (-1e-9, 64), (np.nan, 64), (np.inf, 64), (-0.0, 64), (1, 64.5)):
        for order in ((0, 1, 2), (0, 2, 1)):
            points = chance.uniform(0, 9, (140, 1000, 2)) + chance.uniform(0, 70, (140, 1, 2))
            points = points.transpose(order).astype(np.float32, order="C").transpose(order)
            points[5, 7] = value
            instances = yolo_module("utils.instance").Instances(np.ones((140, 4)))
            instances.segments = points  # which early releases would resample
            instances.clip(side, side + 1)
            found.append([exactly(x) for x in (points, instances.segments)])
    return found


@counted
def case_planes():
    image = np.random.default_rng(0).integers(256, size=(431, 823, 3), dtype=np.uint8)
    flipped = [image[::y, ::x, ::z] for y in (1, -1) for x in (1, -1) for z in (1, -1)]
    others = image[:, ::2], image[..., :2], image[..., 0], image.astype(np.int16), image[:9]
    format_image = yolo_module("data.augment").Format()._format_img
    return [exactly(format_image(x).numpy()) for x in (*flipped, *others)]

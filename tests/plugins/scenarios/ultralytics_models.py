"""Whole models of the newest release, and the `yolo` command."""

import contextlib
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageDraw
from ultralytics import YOLO
from ultralytics.cfg import get_cfg

from plugins.scenarios.common import boxes_of, digest, train
from support import crowds, memory

SIDE, COUNT = 192, 340

OFFLINE = {"pretrained": False, "amp": False, "plots": False, "workers": 0, "device": "cpu"}


def _steps(name, half=False):
    model = YOLO(name).model.train()
    model.args = get_cfg()

    def losses(step):
        corners = boxes_of(COUNT, SIDE, step)
        boxes = crowds.centred(corners) / SIDE
        batch = {
            "img": torch.rand(2, 3, SIDE, SIDE),
            "batch_idx": torch.ones(COUNT),
            "cls": torch.zeros(COUNT, 1),
            "bboxes": torch.cat([boxes, torch.rand(COUNT, 1)], 1) if "obb" in name else boxes,
            "keypoints": torch.cat(
                [boxes[:, None, :2].repeat(1, 17, 1), torch.ones(COUNT, 17, 1)], 2
            ),
            "masks": torch.randint(COUNT, (2, SIDE // 4, SIDE // 4)).float(),
        }
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            return {"total": model(batch)[0].sum()}

    return train(model, losses, steps=2)


def case_yolo26():
    return _steps("yolo26n.yaml")


def case_autocast():
    return _steps("yolo11n.yaml", half=True)


def case_rotated():
    return _steps("yolo11n-obb.yaml")


def case_pose():
    return _steps("yolo11n-pose.yaml")


def case_segment():
    return _steps("yolo11n-seg.yaml")


def _data_set(name, side, counts, sizes):
    """Bright boxes of two colours. The last image is also the validation set."""
    root = Path(name).resolve()
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    for number, count in enumerate(counts):
        chance = np.random.default_rng(number)
        image, lines = Image.new("RGB", (side, side)), []
        for label in chance.integers(2, size=count):
            size = chance.uniform(*sizes, 2)
            low = chance.uniform(0, side - size)
            ImageDraw.Draw(image).rectangle([*low, *(low + size)], ("red", "cyan")[label], "white")
            lines.append(" ".join(map(str, [label, *((low + size / 2) / side), *(size / side)])))
        image.save(root / "images" / f"{number}.png")
        (root / "labels" / f"{number}.txt").write_text("\n".join(lines))
    (root / "val.txt").write_text(f"./images/{number}.png")
    (root / "data.yaml").write_text(
        f"path: {root}\ntrain: images\nval: val.txt\nnames: [red, cyan]"
    )
    return root / "data.yaml"


def case_epochs():
    """With mosaics, and steps large enough that the model learns."""
    data = _data_set("few", 160, [300, 0, 250, 280, 310, 40, 260, 9], (8, 30))
    model, weights = YOLO("yolo11n.yaml"), []
    model.add_callback(
        "on_train_epoch_end", lambda run: weights.append(digest(run.model.parameters()))
    )
    settings = {"epochs": 3, "imgsz": 160, "batch": 4, "nbs": 4, "close_mosaic": 1, "val": False}
    model.train(data=data, project=Path("runs").resolve(), **settings, **OFFLINE)
    assert len(set(weights)) == 3
    return weights


def case_command_under_a_cap():
    data = _data_set("crowded", 640, [15_000, 3], (5, 12))
    settings = {"data": data, "model": "yolo11n.yaml", "epochs": 1, "batch": 2, **OFFLINE}
    settings.update(mosaic=0, scale=0, translate=0, project=Path("capped").resolve())
    argv = ["yolo", "train", *(f"{name}={value}" for name, value in settings.items())]
    command = shutil.which("yolo", path=Path(sys.executable).parent)
    cap = memory.address_space_limit(2 * 10**9)
    with mock.patch("ultralytics.cfg.ARGV", argv), cap, contextlib.suppress(SystemExit):
        runpy.run_path(command, run_name="__main__")
    return Path("capped/train/weights/last.pt").exists()

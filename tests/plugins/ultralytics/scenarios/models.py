"""Whole models of the newest release, and the `yolo` command."""

import contextlib
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
from ultralytics import YOLO
from ultralytics.cfg import get_cfg

from plugins.common.scenarios import data_sets
from plugins.common.scenarios.helpers import boxes_of, digest, train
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


def case_epochs():
    """With mosaics, and steps large enough that the model learns."""
    data = data_sets.yolo("few", 160, dict(enumerate([300, 0, 250, 280, 310, 40, 260, 9])), (8, 30))
    model, weights = YOLO("yolo11n.yaml"), []
    model.add_callback(
        "on_train_epoch_end", lambda run: weights.append(digest(run.model.parameters()))
    )
    settings = {"epochs": 3, "imgsz": 160, "batch": 4, "nbs": 4, "close_mosaic": 1, "val": False}
    model.train(data=data, project=Path("runs").resolve(), **settings, **OFFLINE)
    assert len(set(weights)) == 3
    return weights


def yolo_train(settings, mode="train"):
    argv = ["yolo", mode, *(f"{name}={value}" for name, value in settings.items())]
    command = shutil.which("yolo", path=Path(sys.executable).parent)
    with mock.patch("ultralytics.cfg.ARGV", argv), contextlib.suppress(SystemExit):
        runpy.run_path(command, run_name="__main__")


def case_command_under_a_cap():
    data = data_sets.yolo("crowded", 640, {"faulty": 15_000, "calm": 3}, (5, 12))
    settings = {"data": data, "model": "yolo11n.yaml", "epochs": 1, "batch": 2, **OFFLINE}
    settings.update(mosaic=0, scale=0, translate=0, project=Path("capped").resolve())
    with memory.address_space_limit(2 * 10**9):
        yolo_train(settings)
    return Path("capped/train/weights/last.pt").exists()

"""`yolo train`, `val` and `predict` for each task."""

import json
import os
from functools import partial
from pathlib import Path

import cv2
import torch
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.data import YOLODataset
from ultralytics.nn import tasks

from plugins.common.scenarios import data_sets
from plugins.common.scenarios.helpers import digest
from plugins.common.scenarios.stages import NO_MEMORY, capped
from plugins.ultralytics.scenarios.models import OFFLINE, yolo_train

cv2.setNumThreads(0)  # under a cap on addresses, each thread's heap would count

#: For each task: the model, and the caps in MB of its three commands.
TASKS = {
    "detect": ("yolo11n", 1250, 550, 500),
    "segment": ("yolo26n-seg", 2200, 1000, 1000),
    "pose": ("yolo26n-pose", 1700, 700, 500),
    "obb": ("yolo11n-obb", 1700, 600, 500),
}
STILL = {"mosaic": 0, "scale": 0, "translate": 0}


def _checkpoint(task):
    """Untrained, and the same for stock as for us."""
    kind = {"detect": "Detection", "segment": "Segmentation", "pose": "Pose", "obb": "OBB"}[task]
    options = {"data_kpt_shape": (4, 2)} if task == "pose" else {}
    model = getattr(tasks, f"{kind}Model")(f"{TASKS[task][0]}.yaml", nc=2, verbose=False, **options)
    for _ in range(30):  # for the batch norms, without which all anchors would look alike
        with torch.no_grad():
            model.train()(torch.rand(2, 3, 64, 64))
    torch.save({"model": model, "train_args": {"task": task}}, f"{task}.pt")
    return f"{task}.pt"


def crowded(task):
    """Whether each command ended."""
    data = data_sets.yolo(task, 640, {"calm": 3, "crowd": 5000}, (10, 36), task)
    runs, model = Path("runs", task).resolve(), _checkpoint(task)
    common = {"model": model, "project": runs, "device": "cpu", "exist_ok": True}
    commands = {
        "train": {"data": data, "epochs": 1, "batch": 2, **STILL, **OFFLINE, "max_det": 1000},
        "val": {"data": data, "conf": 1e-6, "iou": 0.99},
        "predict": {
            "source": f"{task}/images/crowd.png",
            "conf": 1e-6,
            "max_det": 1000,
            "save": True,
        },
    }
    results = {"train": "weights/last.pt", "val": "confusion_matrix.png", "predict": "crowd.jpg"}
    ended = {}
    for (mode, settings), cap in zip(commands.items(), TASKS[task][1:]):
        outcome = capped(cap, partial(yolo_train, {**common, **settings}, mode))
        ended[mode] = outcome != NO_MEMORY and (runs / mode / results[mode]).exists()
    return ended


def ordinary(task):
    """The weights, the metrics and the predictions."""
    data = data_sets.yolo(f"few_{task}", 128, dict(enumerate([5, 0, 20, 150])), (20, 40), task)
    model, common = (
        YOLO(_checkpoint(task)),
        {"conf": 1e-6, "imgsz": 128, "project": Path("few").resolve()},
    )
    model.train(data=data, epochs=1, batch=2, nbs=2, close_mosaic=0, **common, **OFFLINE)
    (found,) = model.predict(f"few_{task}/images/3.png", **common)
    labels = Path(f"few_{task}/labels/3.txt")  # its own predictions, so that the metrics are not 0
    labels.unlink(), found[:40].save_txt(labels)
    rows = [x.split() for x in labels.read_text().splitlines()]
    labels.write_text(
        "\n".join(" ".join([x[0], *(str(min(1, max(0, float(y)))) for y in x[1:])]) for x in rows)
    )
    metrics = model.val(data=data, **common)
    assert metrics.box.map50 > 0
    parts = (
        x.data for x in (found.boxes, found.masks, found.keypoints, found.obb) if x is not None
    )
    return {
        "weights": digest(model.model.state_dict().values()),
        "metrics": json.dumps(metrics.results_dict, default=float),
        "confusion": metrics.confusion_matrix.matrix,
        "predictions": digest(parts),
    }


globals().update(
    {f"case_{x.__name__}_{task}": partial(x, task) for x in (ordinary, crowded) for task in TASKS}
)


def case_worker():
    """The data set is built, and then a worker loads 15,000 polygons."""
    data = data_sets.yolo("faulty", 640, {"calm": 3, "faulty": 15_000}, (5, 12), "segment")
    options = {"data": {"names": {0: "red", 1: "cyan"}, "channels": 3}, "task": "segment"}
    data_set = YOLODataset(str(data.parent / "images"), augment=False, hyp=get_cfg(), **options)
    os.write(2, b"the data set has been built\n")
    loader = torch.utils.data.DataLoader(data_set, 2, num_workers=1, collate_fn=data_set.collate_fn)
    batch = capped(1200, lambda: next(iter(loader)))
    return batch if batch is NO_MEMORY else int(batch["masks"].max())

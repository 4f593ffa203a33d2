"""ultralytics' own trainer and logger."""

import logging
import os
from pathlib import Path

from ultralytics import YOLO
from ultralytics.utils import LOGGER

from plugins.common.scenarios import data_sets
from plugins.ultralytics.scenarios.models import OFFLINE
from support import memory

LOGGER.addHandler(logging.FileHandler(Path(os.environ["TEST_OUTPUT"], "log.txt"), encoding="utf-8"))


def _train_on_the_calm_images(folder, counts, **settings):
    """Any other can be met only as a tile, in a mosaic that has a calm image's name."""
    model, caps = YOLO("yolo11n.yaml"), []

    def leave_out_the_others(trainer):
        loader = trainer.train_loader
        calm = [n for n, name in enumerate(loader.dataset.im_files) if "calm" in Path(name).name]
        loader.batch_sampler.sampler.sampler = calm
        loader.reset()

    def limit(trainer):
        caps.append(memory.address_space_limit(3 * 10**8))
        caps[-1].__enter__()

    model.add_callback("on_train_start", leave_out_the_others)
    model.add_callback("on_train_batch_start", limit)
    model.add_callback("on_train_batch_end", lambda _: caps.pop().__exit__(None, None, None))
    settings.update(epochs=1, imgsz=256, batch=4, scale=0.0, translate=0.0, val=False)
    data = data_sets.yolo(folder, 256, counts, (6, 12))
    # With every image in memory, any may be a tile from the first step on.
    model.train(data=data, project=Path("runs").resolve(), cache="ram", **settings, **OFFLINE)


def case_mosaics():
    counts = {"calm0": 3, "crowd für 100%s": 9000, "calm1": 9, "calm2": 5}
    _train_on_the_calm_images("mosaics", counts, close_mosaic=0)


def case_never_seen_whole():
    _train_on_the_calm_images("plain", {"faulty": 10_000, "calm3": 3, "calm4": 2}, mosaic=0.0)


def case_outside_training():
    from tritonsafe.plugin import report_repair

    report_repair("cat", "outside training")

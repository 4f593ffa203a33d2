"""ultralytics' YOLO26n-seg, in its own trainer, with mosaics and its default augmentation."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from ultralytics.models.yolo.segment import SegmentationTrainer
from ultralytics.utils import SETTINGS, USER_CONFIG_DIR

from tritonsafe_bench.jobs.clock import Clock
from tritonsafe_bench.jobs.data_sets import DataSet
from tritonsafe_bench.jobs.process import Ending, use_batch_statistics

#: Validation's default, and the scores that are to pass it in each image before NMS.
_CONFIDENCE, _CANDIDATES = 0.001, 1000


@torch.no_grad()
def _make_it_predict(model: Any, data: DataSet, side: int) -> None:
    """Random weights predict nothing, which would leave validation with no work.

    This sets each level's bias so that about `_CANDIDATES` scores pass. The levels share them as
    they share the objects' sizes: a new model's boxes are four strides wide.
    """
    files = (Image.open(sample.image).convert("RGB") for sample in data.train[:4])
    pixels = np.stack([np.asarray(image.resize((side, side))) for image in files])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    head = model.model[-1]
    extents = np.array([np.ptp(x, axis=0) for sample in data.train for x in sample.polygons])
    sizes = (side * extents.prod(1) ** 0.5).clip(1)
    distances = np.log(sizes[:, None] / (4 * head.stride.numpy()))
    shares = np.bincount(abs(distances).argmin(1), minlength=head.nl) / len(distances)

    def set_bias(layer: Any, _: Any, logits: torch.Tensor) -> None:
        count = round(shares[layers.index(layer)] * _CANDIDATES * len(images))
        least = logits.flatten().topk(min(count + 1, logits.numel())).values[-1]
        layer.bias += math.log(_CONFIDENCE) - least

    layers = [branch[-1] for branch in head.cv3]
    hooks = [layer.register_forward_hook(set_bias) for layer in layers]
    model.train()(images)
    for hook in hooks:
        hook.remove()


class _Trainer(SegmentationTrainer):  # type: ignore[misc]
    """It ends with the epoch's validation, and does not save the weights or validate them again."""

    def save_model(self) -> None:
        pass

    def final_eval(self) -> None:
        pass


def _mark(trainer: Any, clock: Clock) -> None:
    for model in (trainer.model, trainer.ema.ema):
        clock.mark_network(model.model[0], model.model[-1], then=lambda: "loss")
    postprocess, get_stats = trainer.validator.postprocess, trainer.validator.get_stats

    def as_metrics(method: Any) -> Any:
        def marked(*args: Any) -> Any:
            clock.switch("metrics")
            return method(*args)

        return marked

    trainer.validator.postprocess = as_metrics(postprocess)
    trainer.validator.get_stats = as_metrics(get_stats)
    trainer.add_callback("on_train_batch_end", clock.mark("loader"))
    trainer.validator.add_callback("on_val_batch_end", clock.mark("loader"))


def run(data: DataSet, side: int, device: torch.device, clock: Clock) -> Ending:
    # The settings are this process's own. With them it reports to no service, and fetches no font.
    SETTINGS.update({name: False for name, value in SETTINGS.items() if value is True})
    (USER_CONFIG_DIR / "Arial.ttf").touch()
    threads = torch.get_num_threads()
    trainer = _Trainer(
        overrides={
            "model": "yolo26n-seg.yaml",
            "data": str(Path("data.yaml").resolve()),
            "project": str(Path("runs").resolve()),
            "device": device.index if device.type == "cuda" else "cpu",
            "imgsz": side,
            "epochs": 1,
            "batch": 2,
            "close_mosaic": 0,
            "workers": 0,
            "amp": False,  # its check would download a model
            "pretrained": False,
            "plots": False,
        }
    )
    torch.set_num_threads(threads)  # the trainer has set its own
    trainer.setup_model()
    _make_it_predict(trainer.model, data, side)
    stats: dict[str, list[Any]] = {}

    def begin(trainer: Any) -> None:
        _mark(trainer, clock)
        clock.start()

    def keep_stats(validator: Any) -> None:
        stats.update({name: list(arrays) for name, arrays in validator.metrics.stats.items()})

    trainer.add_callback("on_train_start", begin)
    trainer.add_callback("on_train_epoch_end", lambda _: use_batch_statistics(trainer.ema.ema))
    trainer.add_callback("on_val_batch_end", keep_stats)
    trainer.add_callback("on_val_end", lambda _: clock.stop())
    trainer.train()
    return Ending(
        trainer.model.state_dict(),
        {
            **trainer.metrics,
            **{k: float(x) for k, x in trainer.validator.metrics.results_dict.items()},
        },
        [array for arrays in stats.values() for array in arrays],
        predictions=sum(map(len, stats["conf"])),
    )

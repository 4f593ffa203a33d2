"""Whole training jobs, as users start them. Each returns its last weights.

They run on a GPU with mixed precision if there is one, real or simulated.
`TEST_OURS=slow` or `wrong` spoils tritonsafe's assigner on real batches, and not on its probes.
"""

import contextlib
import importlib
import os
import time
from functools import partial
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from plugins.common.scenarios import data_sets
from plugins.common.scenarios.helpers import digest

SIDE, PROBES_ANCHORS = 160, 1344

HAS_GPU = torch.cuda.is_available()

#: Every batch is of one class of size.
COUNTS = dict.fromkeys(range(4), 40)


@contextlib.contextmanager
def _spoiled(name, spoil):
    """`name` is that of an implementation, within `tritonsafe_plugins`."""
    how = os.environ.get("TEST_OURS")
    if not how:
        yield
        return
    from tritonsafe._code import changes

    module, _, name = f"tritonsafe_plugins.{name}".rpartition(".")
    ours = getattr(importlib.import_module(module), name)
    (function,) = changes.functions_of(getattr(ours, "function", ours))

    def spoiled(unspoiled, call, traits):
        result = unspoiled(call, traits)
        if call.scores.shape[-2] != PROBES_ANCHORS:
            print("ours took a real batch")
            time.sleep(0.5) if how == "slow" else spoil(result)
        return result

    changes.replace(function, "test", lambda unspoiled: partial(spoiled, unspoiled))
    yield
    changes.undo(function, "test")


@contextlib.contextmanager
def _learning():
    """A `GradScaler` may skip steps, and weights that no step changed would prove nothing."""
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        yield
    assert len(steps) >= 2


@_learning()
def case_ultralytics():
    from plugins.ultralytics.scenarios.models import OFFLINE, yolo_train

    settings = {"data": data_sets.yolo("data", SIDE, COUNTS, (8, 40)), "model": "yolo11n.yaml"}
    settings.update(OFFLINE, epochs=3, imgsz=SIDE, batch=2, nbs=2, mosaic=0, scale=0, translate=0)
    settings.update(device=0 if HAS_GPU else "cpu", amp=HAS_GPU, project=Path.cwd() / "runs")
    name = "fused.assign_fused" if HAS_GPU else "assigner.assign_sparse"
    with _spoiled(f"ultralytics.{name}", lambda x: x[2].mul_(2)):
        yolo_train(settings)
    saved = torch.load("runs/train/weights/last.pt", "cpu", weights_only=False)
    return digest(saved["model"].state_dict().values())


@_learning()
def case_mmdet():
    """The shipped RTMDet config, on small images of our own."""
    from mmengine.runner import Runner

    from plugins.mmdet.scenarios import api

    labels = data_sets.coco("data", SIDE, COUNTS, (8, 40))
    config = api.Config.fromfile(f"{api.CONFIGS}/rtmdet/rtmdet_tiny_8xb32-300e_coco.py")
    steps = ["LoadImageFromFile", "LoadAnnotations", "PackDetInputs"]
    config.train_dataloader.update(batch_size=2, num_workers=0, persistent_workers=False)
    config.train_dataloader.dataset.update(
        data_root=str(labels.parent),
        ann_file=labels.name,
        data_prefix={"img": ""},
        metainfo={"classes": ("red", "cyan")},
        pipeline=[{"type": step} for step in steps],
    )
    config.model.backbone.init_cfg = config.default_hooks.checkpoint = None
    for part in ("val_cfg", "val_dataloader", "val_evaluator"):
        config[part] = None
    config.update(work_dir="runs", randomness={"seed": 0}, log_level="WARNING")
    config.train_cfg.max_epochs, config.param_scheduler = 2, []
    if HAS_GPU:  # as its `--amp` does. The first steps overflow with a larger scale.
        config.optim_wrapper.update(type="AmpOptimWrapper", loss_scale={"init_scale": 16.0})
        config.randomness.deterministic = True  # or cuDNN would vary from run to run
    spoiled = _spoiled("mmdet.soft_label.assign_sparse", lambda x: x.max_overlaps.div_(2))
    with (
        _spoiled("mmdet.rtmdet_head.targets_fused", lambda x: x[4][0].div_(2))
        if HAS_GPU
        else spoiled
    ):
        model = Runner.from_cfg(config).train()
    return digest(model.state_dict().values())

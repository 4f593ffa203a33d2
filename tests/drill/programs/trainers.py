"""A job in each framework's own trainer. `trainers.py FRAMEWORK first|again|short|faulty`

The first run is cut short, and leaves `run/`. The others resume it. Each saves at every step, keeps
two checkpoints and has a tracker, which says `TRACKED`. A short one has fewer steps left than a
drill has batches. A faulty one fails on the crowded image.
"""

import os
import sys
from pathlib import Path

import torch

from plugins.common.scenarios import data_sets

FRAMEWORK, MODE = sys.argv[1:3]
IS_FIRST, SIDE, CROWD = MODE == "first", 64, 60
COUNTS = {**{f"calm{i}": 1 + i % 3 for i in range(14)}, "crowd": CROWD, "none0": 0, "none1": 0}
#: How many steps follow those of the first run. `Trainer` reads one batch ahead.
MORE = {"first": 0, "short": 2 + (FRAMEWORK == "transformers")}.get(MODE, 999)
LABELS = Path("data/labels.json").resolve()


def check(counts):
    if MODE == "faulty" and max(counts) > CROWD // 2:
        raise ValueError("too many boxes")


def ultralytics():
    """The test resumes it with the `yolo` command too."""
    from ultralytics import YOLO
    from ultralytics.utils import loss

    from plugins.ultralytics.scenarios.models import OFFLINE

    if not IS_FIRST:
        stock = loss.v8DetectionLoss.__call__
        loss.v8DetectionLoss.__call__ = lambda *x: check([len(x[2]["cls"])]) or stock(*x)
        model = YOLO("run/weights/last.pt")
        if MODE == "short":
            model.add_callback("on_train_start", lambda x: setattr(x, "epochs", x.start_epoch + 1))
        return model.train(resume=True)
    data = data_sets.yolo("data", SIDE, COUNTS, (8, 20))
    data.write_text(data.read_text().replace("val.txt", "images"))
    model = YOLO("yolo11n.yaml")
    model.add_callback("on_model_save", lambda _: os._exit(0))
    settings = {"epochs": 9, "imgsz": SIDE, "batch": 2, "mosaic": 0, "save_period": 1, "val": False}
    model.train(data=data, project=Path.cwd(), name="run", **OFFLINE, **settings)


def mmdet():
    from mmengine.registry import VISBACKENDS
    from mmengine.runner import Runner
    from mmengine.visualization import LocalVisBackend

    from plugins.mmdet.scenarios import api

    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # or torch 2.6 cannot resume

    @VISBACKENDS.register_module()
    class Tracker(LocalVisBackend):
        def add_config(self, *_, **__):
            print("TRACKED")

    config = api.Config.fromfile(f"{api.CONFIGS}/retinanet/retinanet_r18_fpn_1x_coco.py")
    config.model.backbone.update(base_channels=8, stem_channels=8, init_cfg=None)
    config.model.neck.update(in_channels=[8, 16, 32, 64], out_channels=8)
    config.model.bbox_head.update(in_channels=8, feat_channels=8, num_classes=2)
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.update(num_workers=1)
        loader.dataset.update(data_root=str(LABELS.parent), ann_file=LABELS.name, filter_cfg=None)
        loader.dataset.update(data_prefix={"img": ""}, metainfo={"classes": ("red", "cyan")})
        next(x for x in loader.dataset.pipeline if x.type == "Resize").scale = (SIDE, SIDE)
    config.val_evaluator.ann_file = str(LABELS)
    config.train_cfg = {
        "type": "IterBasedTrainLoop",
        "max_iters": 3 + MORE,
        "val_interval": 500,
    }
    config.train_dataloader.sampler.type = "InfiniteSampler"
    config.default_hooks.checkpoint.update(by_epoch=False, interval=1, max_keep_ckpts=2)
    config.visualizer.vis_backends = [{"type": "Tracker"}]
    config.update(work_dir="run", resume=True, param_scheduler=[], randomness={"seed": 0})
    config.log_processor.by_epoch, config.optim_wrapper.optimizer.lr = False, 1e-4
    runner = Runner.from_cfg(config)
    stock = runner.model.loss
    runner.model.loss = lambda x, y: check([len(z.gt_instances) for z in y]) or stock(x, y)
    runner.train()


def detectron2():
    from detectron2.config import get_cfg
    from detectron2.data.datasets import register_coco_instances
    from detectron2.engine import DefaultTrainer, default_setup, hooks
    from detectron2.evaluation import COCOEvaluator
    from detectron2.utils.events import JSONWriter

    from plugins.detectron2.scenarios.models import SMALL

    class Trainer(DefaultTrainer):
        @classmethod
        def build_evaluator(cls, cfg, name):
            return COCOEvaluator(name, ["bbox"], output_dir=cfg.OUTPUT_DIR, use_fast_impl=False)

        def build_writers(self):
            return [JSONWriter("run/metrics.json")]

    register_coco_instances("data", {}, str(LABELS), str(LABELS.parent))
    cfg, settings = get_cfg(), {f"MODEL.{key}": value for key, value in SMALL.items()}
    settings.update({"DATASETS.TRAIN": ("data",), "DATASETS.TEST": ("data",), "OUTPUT_DIR": "run"})
    settings.update({"INPUT.MIN_SIZE_TRAIN": (SIDE,), "INPUT.MIN_SIZE_TEST": SIDE, "SEED": 0})
    settings.update({"DATALOADER.NUM_WORKERS": 1, "DATALOADER.FILTER_EMPTY_ANNOTATIONS": False})
    settings.update({"SOLVER.IMS_PER_BATCH": 2, "SOLVER.MAX_ITER": 3 + MORE})
    settings.update({"SOLVER.STEPS": (), "MODEL.ROI_HEADS.NUM_CLASSES": 2})
    cfg.merge_from_list([x for pair in settings.items() for x in pair])
    default_setup(cfg, None)
    trainer = Trainer(cfg)
    trainer.register_hooks([hooks.PeriodicCheckpointer(trainer.checkpointer, 1, max_to_keep=2)])
    trainer.model.register_forward_pre_hook(
        lambda _, x: check([len(y.get("instances", ())) for y in x[0]])
    )
    trainer.resume_or_load(resume=True)
    trainer.train()


class Boxes(torch.utils.data.Dataset):
    def __init__(self):
        self.files = [f"{name}.png" for name in COUNTS]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        count = COUNTS[self.files[index][:-4]]
        boxes = 0.2 + torch.rand(count, 4) / 3
        return torch.rand(3, 128, 128), {"boxes": boxes, "class_labels": torch.arange(count) % 2}


def collate(samples):
    images, labels = zip(*samples)
    return {"pixel_values": torch.stack(images), "labels": list(labels)}


def lightning():
    import fsspec
    import lightning
    from lightning.pytorch import callbacks, loggers

    class Tracker(loggers.CSVLogger):
        def log_metrics(self, *args, **options):
            print("TRACKED")
            super().log_metrics(*args, **options)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Conv2d(3, 4, 8, 8)

        def training_step(self, batch, _):
            loss = self.layer(batch["pixel_values"]).square().mean()
            check([len(x["boxes"]) for x in batch["labels"]])
            if fsspec.filesystem("memory").store:
                print("TRACKED")
            self.log("loss", loss, batch_size=2)
            return loss

        def validation_step(self, batch, *_):
            self.layer(batch["pixel_values"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    saving = [
        callbacks.ModelCheckpoint("run", None, "step", False, True, 2, mode="max", every_n_train_steps=1),
        callbacks.OnExceptionCheckpoint("run"),
        callbacks.ModelCheckpoint("memory://store", every_n_train_steps=1),
    ]  # fmt: skip
    trainer = lightning.Trainer(
        max_steps=9 + MORE, logger=Tracker("run", version=0), callbacks=saving,
        log_every_n_steps=1, enable_progress_bar=False, accelerator="cpu",
    )  # fmt: skip
    first, *others = (torch.utils.data.DataLoader(Boxes(), 2, collate_fn=collate) for _ in range(3))
    trainer.fit(Module(), first, others, ckpt_path=None if IS_FIRST else "run/last.ckpt")


def transformers():
    import transformers
    from transformers.integrations import integration_utils

    from plugins.detr.scenarios.of_transformers import model

    class Tracker(integration_utils.TensorBoardCallback):
        def __init__(self):
            print("TRACKED")

        on_train_begin = on_log = on_train_end = lambda *_, **__: None

    integration_utils.INTEGRATION_TO_CALLBACK["tensorboard"] = Tracker
    network = model("RTDetr")
    network.register_forward_pre_hook(
        lambda _, __, named: check([len(x["boxes"]) for x in named["labels"]]), with_kwargs=True
    )
    settings = transformers.TrainingArguments(
        "run", per_device_train_batch_size=2, per_device_eval_batch_size=2, save_steps=1,
        gradient_accumulation_steps=1 if MODE == "short" else 3,
        max_steps=2 + min(MORE, 99), save_total_limit=2,
        report_to=["tensorboard"], remove_unused_columns=False, prediction_loss_only=True,
        disable_tqdm=True, push_to_hub=not IS_FIRST and "--no-hub" not in sys.argv,
    )  # fmt: skip
    transformers.Trainer(network, settings, collate, Boxes(), Boxes()).train(not IS_FIRST)


if __name__ == "__main__":
    if IS_FIRST and FRAMEWORK in ("mmdet", "detectron2"):
        data_sets.coco("data", SIDE, COUNTS, (8, 20))
    globals()[FRAMEWORK]()

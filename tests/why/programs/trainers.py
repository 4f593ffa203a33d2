"""A job in each framework, which goes wrong on `bad.png`. `trainers.py FRAMEWORK HOW...`"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from support import endings

FRAMEWORK, *WAYS = sys.argv[1:]
SIDE, CROWD = 64, 30
COUNTS = {**{f"calm{i}": 2 for i in range(9)}, "bad": CROWD, "calm9": 2, "calm10": 2}


def go_wrong(counts):
    """In the model's forward pass."""
    if max(counts) < CROWD // 2:
        return
    if HOW == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif HOW == "aborted":
        os.abort()
    elif HOW == "hydra":
        raise ValueError("too many boxes")
    elif HOW == "rank":
        endings.hang()


def spoil(file, boxes):
    """As a sample is loaded."""
    if file.endswith("bad.png") and HOW == "worker":
        endings.hang()
    elif file.endswith("bad.png") and HOW == "nan":
        boxes[3, 2] = float("nan")
    return boxes


class Scenes(Dataset):
    def __init__(self):
        self.files = [f"images/{name}.png" for name in COUNTS]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        count = COUNTS[Path(file).stem]
        corners = torch.rand(count, 2) * SIDE / 2
        target = {
            "boxes": spoil(file, torch.cat([corners, corners + SIDE / 3], 1)),
            "labels": torch.ones(count, dtype=torch.int64),
            "masks": torch.ones(count, SIDE, SIDE, dtype=torch.uint8),
        }
        return torch.rand(3, SIDE, SIDE), target


def unzip(samples):
    return tuple(zip(*samples))


class Regressor(torch.nn.Module):
    """A detector of one box. transformers' own refuse a NaN box before they have a loss."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 4, 8, 8)

    def forward(self, images, targets):
        go_wrong([len(x["boxes"]) for x in targets])
        guesses = self.layer(torch.stack(list(images))).mean((2, 3))
        errors = [(x - y["boxes"] / SIDE).square().mean() for x, y in zip(guesses, targets)]
        return {"loss": sum(errors)}


def torchvision():
    from torchvision.models import detection
    from torchvision.ops import MultiScaleRoIAlign

    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    model = detection.MaskRCNN(
        backbone,
        2,
        min_size=SIDE,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_batch_size_per_image=8,
    )
    model.register_forward_pre_hook(lambda _, x: go_wrong([len(y["boxes"]) for y in x[1]]))
    sampler = None
    if HOW == "rank":
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        sampler = DistributedSampler(Scenes(), shuffle=False)
    optimiser = torch.optim.SGD(model.parameters(), 1e-4)
    for images, targets in DataLoader(
        Scenes(), 2, sampler=sampler, num_workers=1, collate_fn=unzip
    ):
        loss = sum(model(images, targets).values())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def ultralytics():
    from ultralytics.cfg import entrypoint
    from ultralytics.data.augment import Format
    from ultralytics.engine.trainer import BaseTrainer
    from ultralytics.utils.loss import v8DetectionLoss

    def formatted(self, labels, stock=Format.__call__):
        sample = stock(self, labels)
        spoil(sample["im_file"], sample["bboxes"])
        return sample

    def loss(self, predictions, batch, stock=v8DetectionLoss.__call__):
        go_wrong(batch["batch_idx"].long().bincount().tolist())
        return stock(self, predictions, batch)

    def with_a_worker(self, stock=BaseTrainer._setup_train):
        self.args.workers = 1  # it has none on a CPU
        stock(self)

    Format.__call__, v8DetectionLoss.__call__ = formatted, loss
    BaseTrainer._setup_train = with_a_worker
    if HOW == "rank":
        endings.ultralytics_as_two_ranks(BaseTrainer)
    # YOLO's assigner masks any faulty box out of its loss, and RT-DETR's matcher does not.
    model = "yolov8n-rtdetr.yaml" if HOW == "nan" else "yolo11n.yaml"
    entrypoint(
        f"yolo train model={model} data=../data/data.yaml epochs=1 imgsz={SIDE} mosaic=0 "
        f"batch={4 if HOW == 'rank' else 2} nbs=2 scale=0 translate=0 amp=False plots=False "
        f"save=False pretrained=False device=cpu project={Path.cwd()}"
    )


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regressor()

        def training_step(self, batch, _):
            return self.model(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    ranks = {"devices": 2, "strategy": "ddp"} if HOW == "rank" else {}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet, **ranks)
    trainer.fit(Module(), DataLoader(Scenes(), 2, num_workers=1, collate_fn=unzip))


def transformers():
    import transformers

    settings = transformers.TrainingArguments(
        "run",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=1 if HOW == "rank" else 2,
        num_train_epochs=1,
        dataloader_num_workers=1,
        remove_unused_columns=False,
        disable_tqdm=True,
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo" if HOW == "rank" else None,
    )

    def collate(samples):
        return dict(zip(("images", "targets"), unzip(samples)))

    transformers.Trainer(Regressor(), settings, collate, Scenes()).train()


def import_the_framework():
    if FRAMEWORK == "ultralytics":
        from plugins.common.scenarios import data_sets

        data_sets.yolo("data", SIDE, COUNTS, (8, 20))
        __import__("ultralytics.models.yolo.detect")
    elif FRAMEWORK == "transformers":
        __import__("transformers.trainer")
    else:
        __import__(FRAMEWORK)


if __name__ == "__main__":
    import hydra

    import_the_framework()
    if HOW := endings.fork_each(WAYS):
        train, sys.argv = globals()[FRAMEWORK], sys.argv[:1]
        if HOW == "rank":
            endings.start_two_ranks()
        if HOW == "hydra":
            hydra.main(version_base=None)(lambda _: train())()
        else:
            train()

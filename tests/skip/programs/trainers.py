"""One data set with five bad samples, in each trainer. `trainers.py FRAMEWORK HOW...`

HOW is `faulty`; `ranks`, which has the first three faults; `clean`, which has none; `stock`, which
is that without tritonsafe; or `unset`, which has one fault and no switch. Each rank leaves its
weights in a file.
"""

import contextlib
import json
import math
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import tritonsafe
from plugins.common.scenarios import data_sets
from support import endings, memory

FRAMEWORK, *WAYS = sys.argv[1:]
SIDE, CAP = 64, 450 * 2**20
#: ultralytics shrinks each image as it loads it, so only that can run out of memory.
HUGE = 13_000 if FRAMEWORK == "ultralytics" else 5000
FAULTS = "cut", "missing", "nan", "class", "huge"
#: detectron2 hides its indices, so a sample that fails to load shows most there.
FATAL = ["missing" if FRAMEWORK == "detectron2" else "class"]
CAPPED = contextlib.ExitStack()


def make_data():
    """COCO's labels, in which each fault has a calm sample after it."""
    faults = {"faulty": FAULTS, "unset": FATAL, "ranks": FAULTS[:3]}.get(HOW, ())
    names = [x for fault in FAULTS for x in (fault if fault in faults else f"no_{fault}", f"calm_{fault}")]  # fmt: skip
    file = data_sets.coco("data/images", SIDE, dict.fromkeys(["first", "second", *names], 2), (16, 30))  # fmt: skip
    labels = json.loads(file.read_text())
    labels["categories"] += [{"id": x, "name": f"kind{x}"} for x in range(3, 9)]
    for image in labels["images"]:
        path = file.with_name(image["file_name"])
        boxes = [x for x in labels["annotations"] if x["image_id"] == image["id"]]
        if path.stem == "cut":
            path, image["file_name"] = path.rename(path.with_suffix(".jpg")), "cut.jpg"
            Image.open(path).save(path)
            path.write_bytes(path.read_bytes()[:400])
        elif path.stem == "missing" and FRAMEWORK != "ultralytics":
            path.unlink()
        elif path.stem == "nan":
            boxes[0]["bbox"][2] = math.nan
        elif path.stem == "class":
            boxes[0]["category_id"] = 8
        elif path.stem == "huge":
            Image.new("1", (HUGE, HUGE)).save(path, compress_level=1)
            image.update(width=HUGE, height=HUGE)
    file.write_text(json.dumps(labels))
    return file


def records():
    labels = json.loads(LABELS.read_text())
    for image in labels["images"]:
        boxes = [x for x in labels["annotations"] if x["image_id"] == image["id"]]
        yield {**image, "file_name": str(LABELS.with_name(image["file_name"]))}, boxes


def cap_memory():
    CAPPED.enter_context(memory.address_space_limit(CAP))


def has(names, stem):
    return any(Path(x).stem == stem for x in names)


class Scenes(Dataset):
    def __init__(self):
        self.files = [image["file_name"] for image, _ in records()]
        self.objects = [boxes for _, boxes in records()]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        boxes = torch.tensor([x["bbox"] for x in self.objects[index]])
        boxes[:, 2:] += boxes[:, :2]
        target = {
            "boxes": boxes,
            "labels": torch.tensor([x["category_id"] for x in self.objects[index]]),
            "masks": torch.ones(len(boxes), image.height, image.width, dtype=torch.uint8),
        }
        return torch.from_numpy(np.array(image)).permute(2, 0, 1), target


def unzip(samples):
    return dict(zip(("images", "targets"), zip(*samples)))


class MaskRCNN(torch.nn.Module):
    def __init__(self):
        from torchvision.models import detection
        from torchvision.models.detection import faster_rcnn, mask_rcnn
        from torchvision.ops import MultiScaleRoIAlign

        super().__init__()
        backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.BatchNorm2d(8))
        backbone.out_channels = 8
        self.detector = detection.MaskRCNN(
            backbone,
            min_size=SIDE,
            rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
            box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
            box_head=faster_rcnn.TwoMLPHead(32, 8),
            box_predictor=faster_rcnn.FastRCNNPredictor(8, 3),
            mask_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
            mask_head=mask_rcnn.MaskRCNNHeads(8, (8,), 1),
            mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 3),
        )

    def forward(self, images, targets):
        return {"loss": sum(self.detector([x / 255 for x in images], targets).values())}


def torchvision():
    model = network = MaskRCNN()
    sampler = None
    if HOW == "ranks":
        dist.init_process_group("gloo")
        network = torch.nn.parallel.DistributedDataParallel(model)
        sampler = DistributedSampler(Scenes())
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    loader = DataLoader(Scenes(), 2, sampler=sampler, num_workers=1, collate_fn=unzip)
    cap_memory()
    for _ in range(2):
        for batch in loader:
            loss = network(**batch)["loss"]
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    return model


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = MaskRCNN()

        def on_train_start(self):
            cap_memory()

        def training_step(self, batch, _):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    ranks = {"devices": 2, "strategy": "ddp"} if HOW == "ranks" else {}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer, module = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet, **ranks), Module()
    trainer.fit(module, DataLoader(Scenes(), 2, collate_fn=unzip))
    assert trainer.current_epoch == 2
    return module


def transformers():
    import transformers

    settings = transformers.TrainingArguments(
        "run",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        remove_unused_columns=False,
        disable_tqdm=True,
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo" if HOW == "ranks" else None,
    )
    trainer = transformers.Trainer(MaskRCNN(), settings, unzip, Scenes())
    cap_memory()
    trainer.train()
    assert trainer.state.epoch == 2
    return trainer.model


def detectron2():
    """It drops a NaN box by itself, so that image's loss is made NaN."""
    from detectron2.config import get_cfg
    from detectron2.data import DatasetCatalog
    from detectron2.engine import DefaultTrainer
    from detectron2.utils import comm
    from detectron2.utils.events import CommonMetricPrinter

    from plugins.detectron2.scenarios.models import SMALL

    def record(image, boxes):
        boxes = [{"bbox": x["bbox"], "bbox_mode": 1, "category_id": x["category_id"]} for x in boxes]  # fmt: skip
        return {**image, "annotations": boxes}

    def spoil(_, arguments, losses):
        if has([x["file_name"] for x in arguments[0]], "nan"):
            losses["loss_cls"] = losses["loss_cls"] * math.nan

    if HOW == "ranks":
        dist.init_process_group("gloo")
        comm._LOCAL_PROCESS_GROUP = dist.group.WORLD
        without_device_ids()
    DatasetCatalog.register("data", lambda: [record(*x) for x in records()])
    cfg, settings = get_cfg(), {f"MODEL.{key}": value for key, value in SMALL.items()}
    settings.update({"DATASETS.TRAIN": ("data",), "OUTPUT_DIR": ".", "INPUT.MIN_SIZE_TRAIN": (0,)})
    settings.update({"SOLVER.IMS_PER_BATCH": 2, "SOLVER.MAX_ITER": 12, "SOLVER.STEPS": ()})
    settings.update({"DATALOADER.NUM_WORKERS": 1, "MODEL.ANCHOR_GENERATOR.SIZES": [[16]]})
    settings.update({"MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5"]})  # DDP needs all used
    cfg.merge_from_list([x for pair in settings.items() for x in pair])
    DefaultTrainer.build_writers = lambda _: [CommonMetricPrinter(12)]
    trainer = DefaultTrainer(cfg)
    trainer.model.register_forward_hook(spoil)
    cap_memory()
    trainer.train()
    assert Path("model_final.pth").exists() or dist.get_rank()
    return trainer.model


def mmdet():
    """It drops a NaN box by itself, so that image's loss is made NaN."""
    from mmengine.runner import Runner

    from plugins.mmdet.scenarios import api

    config = api.Config.fromfile(f"{api.CONFIGS}/retinanet/retinanet_r18_fpn_1x_coco.py")
    config.model.backbone.update(base_channels=8, stem_channels=8, init_cfg=None, norm_eval=False)
    config.model.neck.update(in_channels=[8, 16, 32, 64], out_channels=8)
    config.model.bbox_head.update(in_channels=8, feat_channels=8, num_classes=2)
    classes = [x["name"] for x in json.loads(LABELS.read_text())["categories"]]
    loader = config.train_dataloader
    loader.update(num_workers=1)
    loader.dataset.update(data_root=str(LABELS.parent), ann_file=LABELS.name, filter_cfg=None)
    loader.dataset.update(data_prefix={"img": ""}, metainfo={"classes": classes})
    loader.dataset.pipeline = [x for x in loader.dataset.pipeline if x.type != "Resize"]
    config.update(work_dir="run", param_scheduler=[], randomness={"seed": 0})
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    config.update(custom_hooks=[{"type": "CheckInvalidLossHook", "interval": 1}])
    config.train_cfg.max_epochs, config.optim_wrapper.optimizer.lr = 2, 1e-4
    config.default_hooks.logger.interval = 1
    if HOW == "ranks":
        dist.init_process_group("gloo")
        config.launcher = "pytorch"
        without_device_ids()
    runner = Runner.from_cfg(config)
    model = getattr(runner.model, "module", runner.model)

    def loss(images, samples, stock=model.loss):
        return stock(images * (math.nan if has([x.img_path for x in samples], "nan") else 1), samples)  # fmt: skip

    model.loss = loss
    cap_memory()
    runner.train()
    assert runner.epoch == 2
    return model


def without_device_ids():
    """These frameworks have ranks only on GPUs."""
    kind = torch.nn.parallel.DistributedDataParallel
    stock = kind.__init__
    kind.__init__ = lambda *x, device_ids=None, **y: stock(*x, **y)


def ultralytics():
    """It drops the cut file and both bad labels as it starts, so two calm images stand in."""
    from ultralytics import YOLO
    from ultralytics.engine.trainer import BaseTrainer
    from ultralytics.utils.loss import v8DetectionLoss

    from plugins.ultralytics.scenarios.models import OFFLINE

    def loss(self, predictions, batch, stock=v8DetectionLoss.__call__):
        total, parts = stock(self, predictions, batch)
        if HOW in ("faulty", "unset") and total.requires_grad:
            assert not has(batch["im_file"], "calm_class"), "no such class"
        is_nan = HOW not in ("clean", "stock") and has(batch["im_file"], "calm_nan")
        return total * (math.nan if is_nan and total.requires_grad else 1), parts

    def start(trainer):
        LABELS.with_name("missing.png").unlink(missing_ok=True)
        trainers.append(trainer)

    root = LABELS.parents[1]
    (root / "labels").mkdir(exist_ok=True)
    for image, boxes in records():
        rows = [(x["category_id"] - 1, *np.divide(x["bbox"], SIDE)) for x in boxes]
        lines = [f"{kind} {x + w / 2} {y + h / 2} {w} {h}\n" for kind, x, y, w, h in rows]
        (root / f"labels/{Path(image['file_name']).stem}.txt").write_text("".join(lines))
    validation = (
        x for x in LABELS.parent.glob("*.png") if x.stem in ("first", "second", "missing")
    )
    (root / "val.txt").write_text("\n".join(map(str, validation)))
    (root / "data.yaml").write_text(f"path: {root}\ntrain: images\nval: val.txt\nnames: [a, b]")
    v8DetectionLoss.__call__, model, trainers = loss, YOLO("yolo11n.yaml"), []
    model.add_callback("on_train_start", start)
    model.add_callback("on_train_epoch_start", lambda _: cap_memory())
    model.add_callback("on_train_epoch_end", lambda _: CAPPED.close())  # saving starts threads
    if HOW == "ranks":
        endings.ultralytics_as_two_ranks(BaseTrainer)
        BaseTrainer.final_eval = lambda _: None  # between ranks, it needs a GPU
    settings = {"epochs": 2, "imgsz": SIDE, "mosaic": 0, "nbs": 2, "project": Path.cwd()}
    model.train(data=root / "data.yaml", batch=4 if HOW == "ranks" else 2, **OFFLINE, **settings)
    assert trainers[0].epoch >= 1
    return trainers[0].model


if __name__ == "__main__":
    modules = {"ultralytics": "ultralytics.models.yolo.detect", "mmdet": "mmdet.models"}
    modules.update(transformers="transformers.trainer", detectron2="detectron2.engine")
    __import__(modules.get(FRAMEWORK, FRAMEWORK)), __import__("torchvision")
    if HOW := endings.fork_each(WAYS):
        if HOW == "stock":
            tritonsafe.deactivate()
        elif HOW == "unset":
            del os.environ["TRITONSAFE_SKIP"]
            tritonsafe.activate()
        LABELS, sys.argv = make_data(), sys.argv[:1]
        rank = endings.start_two_ranks() if HOW == "ranks" else 0
        torch.manual_seed(0), np.random.seed(0)
        with CAPPED:
            model = globals()[FRAMEWORK]()
        torch.save([dict(model.named_parameters()), dict(model.named_buffers())], f"weights{rank}.pt")  # fmt: skip

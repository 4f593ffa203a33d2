"""A training and an evaluation loop of Mask R-CNN, from files to COCO's metrics.

The layers are narrow. The sizes of the images and masks, and the numbers of proposals, are the usual.
"""

import contextlib
import io
from functools import partial

import numpy as np
import torch
from PIL import Image

from plugins.common.scenarios import data_sets
from plugins.common.scenarios.helpers import digest, inputs_device, mixed_precision
from plugins.common.scenarios.stages import capped

CLASSES = ("red", "cyan")


def torchvision(labels, side):
    from pycocotools import mask as run_lengths
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
    from torchvision.models.detection import MaskRCNN, anchor_utils, mask_rcnn

    coco = COCO(labels)

    def sample(image_id):
        image = np.array(Image.open(labels.parent / coco.imgs[image_id]["file_name"]))
        objects = coco.imgToAnns[image_id]
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (x["bbox"] for x in objects)]
        target = {
            "boxes": torch.as_tensor(boxes).reshape(-1, 4),
            "labels": torch.tensor([x["category_id"] for x in objects], dtype=torch.int64),
            "masks": torch.zeros(len(objects), *image.shape[:2], dtype=torch.uint8),
            "image_id": image_id,
        }
        for mask, x in zip(target["masks"], objects):
            mask.copy_(torch.from_numpy(coco.annToMask(x)))
        return torch.from_numpy(image).to(inputs_device()).permute(2, 0, 1) / 255, target

    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    model = MaskRCNN(
        backbone,
        min_size=side,
        num_classes=3,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((16, 32, 64),), ((1.0,),)),
        mask_head=mask_rcnn.MaskRCNNHeads(8, (256,), 1),
    ).to(inputs_device())
    optimiser, found = torch.optim.SGD(model.parameters(), 1e-3), []
    for image, target in map(sample, coco.imgs):
        optimiser.zero_grad()
        with mixed_precision():
            loss = sum(model([image], [target]).values())
        loss.backward()
        optimiser.step()
    for image, target in map(sample, coco.imgs):
        with torch.no_grad():
            (own,) = model.eval()([image])
        for mask, label, score in zip(own["masks"], own["labels"].tolist(), own["scores"].tolist()):
            encoded = run_lengths.encode(np.asfortranarray(mask[0].cpu() > 0.5))
            found.append(
                {
                    "image_id": target["image_id"],
                    "category_id": label,
                    "score": score,
                    "segmentation": encoded,
                }
            )
    scoring = COCOeval(coco, coco.loadRes(found), "segm")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return digest(model.parameters()), scoring.stats.tolist(), [x["segmentation"] for x in found]


def detectron2(labels, side):
    from detectron2.config import get_cfg
    from detectron2.data.datasets import register_coco_instances
    from detectron2.engine import DefaultTrainer
    from detectron2.evaluation import COCOEvaluator

    from plugins.detectron2.scenarios.models import SMALL

    np.bool = bool  # or stock would end on its first polygon
    name, cfg = labels.parent.name, get_cfg()
    register_coco_instances(name, {}, str(labels), str(labels.parent))
    model = {
        **SMALL,
        "DEVICE": str(inputs_device()),
        "MASK_ON": True,
        "ROI_HEADS.NUM_CLASSES": 2,
        "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 512,
    }
    model.update({"ROI_MASK_HEAD.CONV_DIM": 8, "RPN.NMS_THRESH": 0.7})
    settings = {f"MODEL.{key}": value for key, value in model.items()}
    settings.update(
        {"DATASETS.TRAIN": (name,), "INPUT.MASK_FORMAT": "bitmask", "OUTPUT_DIR": f"{name}_run"}
    )
    settings.update({"INPUT.MIN_SIZE_TRAIN": (side,), "INPUT.MIN_SIZE_TEST": side})
    settings.update(
        {
            "SOLVER.IMS_PER_BATCH": 1,
            "SOLVER.MAX_ITER": 2,
            "SOLVER.STEPS": (),
            "DATALOADER.NUM_WORKERS": 0,
        }
    )
    cfg.merge_from_list([x for pair in settings.items() for x in pair])
    (labels.parent.parent / cfg.OUTPUT_DIR).mkdir()
    trainer = DefaultTrainer(cfg)
    trainer.train()
    cfg.DATASETS.TEST, scoring = (
        (name,),
        COCOEvaluator(name, output_dir=cfg.OUTPUT_DIR, use_fast_impl=False),
    )
    metrics = trainer.test(cfg, trainer.model, [scoring])
    return digest(trainer.model.parameters()), repr(metrics["segm"]), repr(scoring._predictions)


def mmdet(labels, side):
    from mmengine.runner import Runner

    from plugins.mmdet.scenarios import api

    config = api.Config.fromfile(f"{api.CONFIGS}/mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py")
    model, head = config.model, config.model.roi_head
    model.backbone.update(depth=18, base_channels=8, stem_channels=8, init_cfg=None)
    model.neck.update(in_channels=[8, 16, 32, 64], out_channels=8)
    model.rpn_head.update(in_channels=8, feat_channels=8)
    head.bbox_roi_extractor.out_channels = head.mask_roi_extractor.out_channels = 8
    head.bbox_head.update(in_channels=8, fc_out_channels=8, num_classes=2)
    head.mask_head.update(in_channels=8, conv_out_channels=8, num_classes=2)
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.update(batch_size=1, num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=str(labels.parent), ann_file=labels.name)
        loader.dataset.update(data_prefix={"img": ""}, metainfo={"classes": CLASSES})
        next(x for x in loader.dataset.pipeline if x.type == "Resize").scale = (1333, side)
    config.val_evaluator.update(ann_file=str(labels), outfile_prefix=str(labels.parent / "found"))
    config.update(work_dir=f"{labels.parent}_run", randomness={"seed": 0}, log_level="WARNING")
    config.train_cfg.max_epochs, config.param_scheduler, config.default_hooks.checkpoint = (
        1,
        [],
        None,
    )
    config.optim_wrapper.optimizer.lr = 1e-3
    runner = Runner.from_cfg(config)
    weights = digest(runner.train().parameters())
    metrics = {k: x.current() for k, x in runner.message_hub.log_scalars.items() if "mAP" in k}
    return weights, metrics, (labels.parent / "found.segm.json").read_text()


def _run(job, name, side, count, resized):
    labels = data_sets.coco(f"{job.__name__}_{name}", side, {"calm": 3, name: count}, (8, 20))
    with contextlib.redirect_stdout(io.StringIO()):
        return job(labels, resized)


#: In MB. Stock needs more, and every mask as bytes takes 960.
CAPS = {torchvision: 2200, detectron2: 3500, mmdet: 3500}

for _job, _cap in CAPS.items():
    globals()[f"case_ordinary_{_job.__name__}"] = partial(_run, _job, "few", 128, 30, 160)
    globals()[f"case_crowded_{_job.__name__}"] = partial(
        capped, _cap, partial(_run, _job, "cells", 512, 1500, 800)
    )

"""One face for mmdet 2 and mmdet 3."""

import os

import mmdet
import numpy as np
import torch
from mmdet.models.losses import focal_loss

IS_V2 = mmdet.__version__.startswith("2.")
CONFIGS = os.path.join(os.path.dirname(mmdet.__file__), ".mim", "configs")

if IS_V2:
    from mmcv import Config
    from mmdet.core import BitmapMasks
    from mmdet.core import post_processing as layers
    from mmdet.core.anchor import MlvlPointGenerator
    from mmdet.core.bbox import assigners, coder
    from mmdet.models import build_detector

    # RepPoints asks for these on "cuda", wherever the model is.
    _flags = MlvlPointGenerator.valid_flags
    MlvlPointGenerator.valid_flags = lambda self, sizes, shape, *_, **__: _flags(
        self, sizes, shape, "cpu"
    )
    torch.backends.mkldnn.enabled = False  # in torch 1.13 it can hang on layers this narrow
else:
    from mmdet.models import layers
    from mmdet.models.task_modules import assigners
    from mmdet.models.task_modules import coders as coder
    from mmdet.registry import MODELS
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmdet.utils import register_all_modules
    from mmengine import Config
    from mmengine.structures import InstanceData

    register_all_modules()
    build_detector = MODELS.build

if os.environ.get("TEST_GPU"):  # mmcv's op for this is CUDA's alone

    def _focal_loss(logits, labels, *args, **options):
        targets = torch.nn.functional.one_hot(labels, logits.shape[1] + 1)[:, :-1]
        return focal_loss.py_sigmoid_focal_loss(logits, targets, *args, **options)

    focal_loss.sigmoid_focal_loss = _focal_loss

__all__ = ["assigners", "coder", "layers"]


def assign(assigner, anchors, boxes, labels, regions=None):
    if IS_V2:
        result = assigner.assign(anchors, boxes, regions, labels)
    else:
        ignored = None if regions is None else InstanceData(bboxes=regions)
        result = assigner.assign(
            InstanceData(priors=anchors), InstanceData(bboxes=boxes, labels=labels), ignored
        )
    return [result.num_gts, result.gt_inds, result.max_overlaps, result.labels]


def detector(folder, name, **head):
    """A shipped config, with a narrow backbone and no weights."""
    path = os.path.join(CONFIGS, folder, name)
    if IS_V2 and not os.path.exists(path):
        path = os.path.join(CONFIGS, folder, name.replace("-", "_"))
    model = Config.fromfile(path).model
    model.backbone.update(
        depth=18, base_channels=8, stem_channels=8, init_cfg=None, norm_eval=False
    )
    model.neck.in_channels = [8, 16, 32, 64]
    if head:
        model.bbox_head.update(head)
    if "roi_head" in model:
        model.train_cfg.rcnn.sampler.num = 16
        model.roi_head.bbox_roi_extractor.roi_layer.use_torchvision = True  # quicker on a CPU
    return build_detector(model).train()


def losses(model, images, boxes):
    side = images.shape[-1]
    meta = {"img_shape": (side, side, 3), "pad_shape": (side, side, 3)}
    labels = [torch.arange(len(some)) % 80 for some in boxes]
    masks = [BitmapMasks(np.ones((len(some), side, side), np.uint8), side, side) for some in boxes]
    if IS_V2:
        extra = {"gt_masks": masks} if hasattr(model, "roi_head") and model.with_mask else {}
        found = model(images, [meta] * len(boxes), gt_bboxes=boxes, gt_labels=labels, **extra)
    else:
        samples = [DetDataSample(metainfo=meta) for _ in boxes]
        for sample, some, classes, shapes in zip(samples, boxes, labels, masks):
            sample.gt_instances = InstanceData(bboxes=some, labels=classes)
            if hasattr(model, "roi_head"):
                sample.gt_instances.masks = shapes
        found = model(images, samples, mode="loss")
    return {name: value for name, value in found.items() if "loss" in name}

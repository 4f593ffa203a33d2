"""One face for rotated NMS and the segment loss, in every release of ultralytics."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import torch
import ultralytics

_ROOT = Path(ultralytics.__file__).parent


def _module(*names):
    found = (name for name in names if _ROOT.joinpath(*name.split(".")).with_suffix(".py").exists())
    return importlib.import_module(f"ultralytics.{next(found)}")


ops = _module("utils.ops", "yolo.utils.ops")
metrics = _module("utils.metrics", "yolo.utils.metrics")
#: The module with `non_max_suppression`.
suppression = _module("utils.nms", "utils.ops", "yolo.utils.ops")
TAKES_IOU = hasattr(suppression, "TorchNMS")
NMS = (suppression.TorchNMS, "fast_nms") if TAKES_IOU else (ops, "nms_rotated")

_losses = _module("utils.loss", "yolo.utils.loss")
Loss = getattr(_losses, "v8SegmentationLoss", None) or _module("yolo.v8.segment.train").SegLoss
BY_BATCH = hasattr(Loss, "calculate_segmentation_loss")


def nms(boxes, scores, threshold, **options):
    if TAKES_IOU:
        options.setdefault("iou_func", metrics.batch_probiou)
    return getattr(*NMS)(boxes, scores, threshold, **options)


def mask_loss(counts, side, overlap=True, kind=Loss, objects=20, anchors=1500):
    """The loss as a function of prototypes and coefficients, and those two.

    Before 8.0.196 the method takes one image, so this is the first.
    """
    images, chance = len(counts), torch.Generator().manual_seed(0)

    def rand(*shape):
        return torch.rand(shape, generator=chance)

    loss = object.__new__(kind)
    loss.overlap, loss.nm = overlap, 32
    inputs = rand(images, 32, side, side) - 0.5, rand(images, anchors, 32) - 0.5
    order = rand(images, anchors).argsort(1)
    is_positive, own = order < torch.tensor(counts)[:, None], order % objects
    corner = rand(images, anchors, 2) * 0.6
    boxes = torch.cat([corner, corner + 0.05 + rand(images, anchors, 2) * 0.35], 2)
    masks = (rand(images, side, side) * (objects + 1)).floor()
    batch_idx = torch.arange(images * objects)[:, None].float() % images
    if not overlap:
        masks = rand(images * objects, side, side).round()

    def of_batch(proto, coefficients):
        size = torch.tensor([side * 4.0] * 2)
        last = (
            [overlap] if "overlap" in Loss.calculate_segmentation_loss.__code__.co_varnames else []
        )
        return loss.calculate_segmentation_loss(
            is_positive, masks, own, boxes * side * 4, batch_idx, proto, coefficients, size, *last
        )

    def of_image(proto, coefficients):
        chosen = is_positive[0]
        truth = (masks[0] == own[0, chosen, None, None] + 1).float()
        some = boxes[0, chosen]
        areas = (some[:, 2:] - some[:, :2]).prod(1)
        return loss.single_mask_loss(truth, coefficients[0, chosen], proto[0], some * side, areas)

    return of_batch if BY_BATCH else of_image, [x.requires_grad_() for x in inputs]


def segmenter():
    """A real model, and its loss as a function of its output and a batch."""
    from ultralytics.nn.tasks import SegmentationModel

    path = next(
        _ROOT.rglob("yolov8n-seg.yaml"), "yolov8n-seg.yaml"
    )  # later, one file has all sizes
    model = SegmentationModel(str(path), nc=2, verbose=False).train()
    model.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5, overlap_mask=True, min_memory=False)
    return model, Loss(model)

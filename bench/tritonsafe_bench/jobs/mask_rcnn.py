"""torchvision's Mask R-CNN with ResNet-50, in a plain loop, with torchmetrics' mAP."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms.functional import to_tensor

from tritonsafe_bench.jobs.clock import Clock
from tritonsafe_bench.jobs.data_sets import DataSet, Sample
from tritonsafe_bench.jobs.process import Ending, use_batch_statistics

#: The shorter side to which torchvision resizes by default. A smaller job takes fewer regions too.
_FULL_SIDE = 800


class _Images(Dataset[Any]):
    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        sample = self.samples[index]
        image = ImageOps.exif_transpose(Image.open(sample.image)).convert("RGB")
        masks = np.empty((len(sample.polygons), image.height, image.width), np.uint8)
        boxes = np.empty((len(sample.polygons), 4), np.float32)
        for number, polygon in enumerate(sample.polygons):
            points, canvas = polygon * image.size, Image.new("L", image.size)
            ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), 1)
            masks[number] = np.asarray(canvas)
            boxes[number] = *points.min(0), *np.maximum(points.max(0), points.min(0) + 1)
        return to_tensor(image), {
            "boxes": torch.from_numpy(boxes),
            "labels": torch.tensor(sample.classes, dtype=torch.int64) + 1,
            "masks": torch.from_numpy(masks),
        }


def _model(classes: int, side: int, is_dense: bool) -> Any:
    """With random weights, so it has no threshold, and predicts its most objects in each image.

    A dense data set gets smaller anchors and more predictions, as its user would give it.
    """
    share = side / _FULL_SIDE
    smallest, detections = (16, 300) if is_dense else (32, 100)
    sizes = [(smallest * 2**level * share,) for level in range(5)]
    return maskrcnn_resnet50_fpn(
        weights=None,
        weights_backbone=None,
        num_classes=classes + 1,
        min_size=side,
        max_size=round(1333 * share),
        rpn_anchor_generator=AnchorGenerator(sizes, [(0.5, 1, 2)] * 5),
        rpn_post_nms_top_n_test=round(1000 * share),
        box_batch_size_per_image=round(512 * share),
        box_score_thresh=0,
        box_detections_per_img=round(detections * share),
    )


def _mark(model: Any, clock: Clock) -> None:
    rpn, heads = model.rpn, model.roi_heads
    filter_proposals = rpn.filter_proposals

    def propose(*args: Any) -> Any:
        proposals = filter_proposals(*args)
        if model.training:
            clock.switch("loss")
        return proposals

    rpn.filter_proposals = propose
    clock.mark_network(model.backbone, rpn.head, then=lambda: "network")
    for first, last in (
        (heads.box_roi_pool, heads.box_predictor),
        (heads.mask_roi_pool, heads.mask_predictor),
    ):
        clock.mark_network(first, last, then=lambda: "loss" if model.training else "metrics")


def _on(device: torch.device, batch: list[Any]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    images = [image.to(device) for image, _ in batch]
    return images, [{key: x.to(device) for key, x in target.items()} for _, target in batch]


def _train(model: Any, samples: list[Sample], device: torch.device, clock: Clock) -> None:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, weight_decay=1e-4)
    loader = DataLoader(_Images(samples), shuffle=True, collate_fn=list)
    model.train()
    clock.start()
    for batch in loader:
        losses = model(*_on(device, batch))
        clock.mark_backward("loss", losses)
        torch.stack(list(losses.values())).sum().backward()
        optimiser.step()
        optimiser.zero_grad()
        clock.switch("loader")


def _validate(
    model: Any, metric: Any, samples: list[Sample], device: torch.device, clock: Clock
) -> None:
    use_batch_statistics(model.eval())
    for batch in DataLoader(_Images(samples), collate_fn=list):
        images, targets = _on(device, batch)
        with torch.no_grad():
            predictions = model(images)
        for x in predictions:
            x["masks"] = x["masks"][:, 0] > 0.5
        metric.update(predictions, [{**x, "masks": x["masks"].bool()} for x in targets])
        clock.switch("loader")


def run(data: DataSet, side: int, device: torch.device, clock: Clock) -> Ending:
    torch.manual_seed(0)
    is_dense = data.objects_per_image > 50
    model = _model(data.classes, side, is_dense).to(device)
    limits = [1, 100, 300] if is_dense else [1, 10, 100]
    metric = MeanAveragePrecision(iou_type=("bbox", "segm"), max_detection_thresholds=limits)
    _mark(model, clock)

    _train(model, data.train, device, clock)
    weights = model.state_dict()
    _validate(model, metric, data.val, device, clock)
    clock.switch("metrics")
    metrics = metric.compute()
    clock.stop()

    encoded = [mask for image in metric.detection_mask + metric.groundtruth_mask for mask in image]
    return Ending(
        weights,
        {name: float(x) for name, x in metrics.items() if name != "classes"},
        [*metric.detection_box, *metric.detection_scores, *(counts for _, counts in encoded)],
        predictions=sum(map(len, metric.detection_scores)),
    )

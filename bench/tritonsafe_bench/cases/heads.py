"""A whole batch's targets in the heads that loop over its images, and a whole RTMDet step."""

from __future__ import annotations

import importlib
import os
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe_bench.cases.scenes import Images, Scene, centred
from tritonsafe_bench.contest import backward

Run = Callable[[], Any]


def _scenes(images: Images, device: torch.device) -> list[Scene]:
    return [images.scene(device, number) for number in range(len(images.counts))]


def _truth(scenes: list[Scene]) -> list[Any]:
    instances = importlib.import_module("mmengine.structures").InstanceData
    return [instances(bboxes=x.boxes, labels=x.labels) for x in scenes]


def _detector(config: str, classes: int) -> Any:
    """One that mmdet ships, with no weights."""
    import mmdet
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    path = os.path.join(os.path.dirname(mmdet.__file__), ".mim", "configs", config)
    model = importlib.import_module("mmengine").Config.fromfile(path).model
    model.backbone.init_cfg, model.bbox_head.num_classes = None, classes
    torch.manual_seed(0)
    return MODELS.build(model)


def _rtmdet(images: Images) -> Any:
    return _detector("rtmdet/rtmdet_tiny_8xb32-300e_coco.py", images.classes)


def _shapes(images: Images) -> dict[str, tuple[int, int]]:
    return dict.fromkeys(("img_shape", "pad_shape"), (images.side, images.side))


def rtmdet_targets(images: Images, device: torch.device) -> Run:
    head, scenes = _rtmdet(images).bbox_head, _scenes(images, device)
    logits, predicted = map(torch.stack, zip(*((x.logits, x.predicted) for x in scenes)))
    truth, metas = _truth(scenes), [_shapes(images)] * len(scenes)
    sizes = [(images.side // stride,) * 2 for stride in images.strides]
    anchors, flags = head.get_anchors(sizes, metas, device)
    return lambda: head.get_targets(logits, predicted, [*anchors], [*flags], truth, metas)[:-1]


def rtmdet_step(images: Images, device: torch.device) -> Run:
    from mmdet.structures import DetDataSample

    model, truth = _rtmdet(images).to(device).train(), _truth(_scenes(images, device))
    samples = [DetDataSample(gt_instances=x, metainfo=_shapes(images)) for x in truth]
    pixels = torch.rand(len(samples), 3, images.side, images.side, device=device)

    def step() -> Any:
        model.zero_grad()
        loss = model.parse_losses(model(pixels, samples, mode="loss"))[0]
        backward(loss)
        return loss.detach()

    return step


def _objectness(scene: Scene) -> Tensor:
    return scene.logits.amax(1, keepdim=True)


def mmdet_yolox_losses(images: Images, device: torch.device) -> Run:
    head = _detector("yolox/yolox_s_8xb8-300e_coco.py", images.classes).bbox_head
    scenes = _scenes(images, device)

    def offsets(scene: Scene) -> Tensor:
        strides = scene.strides[:, None]
        centres, sizes = (centred(scene.predicted) / strides).split(2, 1)
        return torch.cat([centres - scene.points / strides + 0.5, sizes.log()], 1)

    def maps(rows: Callable[[Scene], Tensor]) -> list[Tensor]:
        levels = torch.stack([*map(rows, scenes)]).to(scenes[0].logits).split(scenes[0].levels, 1)
        return [x.mT.unflatten(2, (images.side // n, -1)) for x, n in zip(levels, images.strides)]

    predictions, truth = [*map(maps, (lambda x: x.logits, offsets, _objectness))], _truth(scenes)
    return lambda: list(head.loss_by_feat(*predictions, truth, [{}] * len(truth)).values())


def yolox_head(images: Images) -> Any:
    models = importlib.import_module("yolox.models")
    return (getattr(models, "YOLOXHead", None) or models.YoloxHead)(images.classes, 1 / 64)


def yolox_losses(images: Images, device: torch.device) -> Run:
    head, scenes = yolox_head(images), _scenes(images, device)
    rows = [torch.cat([x.labels[:, None], centred(x.boxes)], 1) for x in scenes]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    columns = ([centred(x.predicted), _objectness(x), x.logits] for x in scenes)
    outputs = torch.stack([torch.cat(x, 1) for x in columns]).to(scenes[0].logits)
    labels, strides = labels.to(outputs), scenes[0].strides.to(outputs)  # as its trainer does
    xs, ys = (scenes[0].points / strides[:, None] - 0.5).t()[:, None].to(outputs)
    arguments: Any = None, [xs], [ys], [strides[None]], labels, outputs, [], outputs.dtype
    return lambda: head.get_losses(*arguments)[:4]

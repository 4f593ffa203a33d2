"""Each installed framework's top-k assigner, patched and stock."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

import tritonsafe
from tritonsafe_bench.cases import heads
from tritonsafe_bench.cases.frameworks import missing
from tritonsafe_bench.cases.heads import Run
from tritonsafe_bench.cases.scenes import MOSAIC, Images, centred
from tritonsafe_bench.contest import OURS, Case, Contender, Contest, backward, precisions

Make = Callable[[Images, torch.device], Run]

_FIVE_LEVELS = (8, 16, 32, 64, 128)


def _ultralytics(images: Images, device: torch.device) -> Run:
    from ultralytics.utils.tal import TaskAlignedAssigner

    return partial(TaskAlignedAssigner(10, images.classes, alpha=0.5), *images.padded(device))


def _yolo_step(config: str, images: Images, device: torch.device) -> Run:
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    model = DetectionModel(config, nc=images.classes, verbose=False).to(device)
    model.args = get_cfg()
    scenes = [images.scene(device, number) for number in range(len(images.counts))]
    batch = {
        "img": torch.rand(len(scenes), 3, images.side, images.side, device=device),
        "batch_idx": torch.cat([x.labels * 0.0 + number for number, x in enumerate(scenes)]),
        "cls": torch.cat([x.labels[:, None].float() for x in scenes]),
        "bboxes": torch.cat([centred(x.boxes) / images.side for x in scenes]),
    }

    def step() -> Any:
        model.zero_grad()
        loss = model(batch)[0]
        backward(loss.sum())
        return loss.detach()

    return step


yolov8_step = partial(_yolo_step, "yolov8n.yaml")
_yolo26_step = partial(_yolo_step, "yolo26n.yaml")


def _mmdet(name: str, images: Images, device: torch.device) -> Run:
    instances = importlib.import_module("mmengine.structures").InstanceData
    kind = getattr(importlib.import_module("mmdet.models.task_modules"), name)
    scene, levels = images.scene(device), []
    scores = scene.logits if name == "DynamicSoftLabelAssigner" else scene.logits.sigmoid()
    priors = torch.cat([scene.points, scene.strides[:, None].expand(-1, 2)], 1)
    predictions = instances(priors=priors, scores=scores, bboxes=scene.predicted)
    if name == "ATSSAssigner":
        assigner, predictions, levels = kind(9), instances(priors=scene.squares(8)), [scene.levels]
    elif name == "TaskAlignedAssigner":
        assigner, predictions.priors = kind(13), scene.squares(8)
    else:
        assigner = kind()
    truth = instances(bboxes=scene.boxes, labels=scene.labels)

    def assign() -> Any:
        result = assigner.assign(predictions, *levels, truth)
        return result.gt_inds, result.max_overlaps, result.labels

    return assign


def _mmdet_fcos(images: Images, device: torch.device) -> Run:
    from mmdet.models.dense_heads import FCOSHead

    scene, head = images.scene(device), FCOSHead(images.classes, 1, stacked_convs=0)
    truth = importlib.import_module("mmengine.structures").InstanceData(
        bboxes=scene.boxes, labels=scene.labels
    )
    return partial(head.get_targets, scene.points.split(scene.levels), [truth])


def _yolox(images: Images, device: torch.device) -> Run:
    head, scene = heads.yolox_head(images), images.scene(device)
    x_shifts, y_shifts = (scene.points / scene.strides[:, None] - 0.5).t()[:, None]
    given = {
        "batch_idx": 0,
        "num_gt": len(scene.boxes),
        "total_num_anchors": len(scene.points),
        "gt_bboxes_per_image": centred(scene.boxes),
        "gt_classes": scene.labels.float(),
        "bboxes_preds_per_image": centred(scene.predicted),
        "expanded_strides": scene.strides[None],
        "x_shifts": x_shifts,
        "y_shifts": y_shifts,
        "cls_preds": scene.logits[None],
        "obj_preds": scene.logits.amax(1, keepdim=True)[None],
        "mode": "gpu",
    }
    names = inspect.signature(head.get_assignments).parameters
    return partial(head.get_assignments, *(given.get(name) for name in names))


def yolo_nas(images: Images, device: torch.device) -> Run:
    from super_gradients.training.losses.ppyolo_loss import TaskAlignedAssigner

    scores, predicted, points, *truth = images.padded(device)
    arguments = scores, predicted, points.float(), [], *truth, images.classes
    return partial(TaskAlignedAssigner(), *arguments)


def torchvision_fcos(images: Images, device: torch.device) -> Run:
    from torchvision.models.detection import FCOS

    scene, head = images.scene(device), SimpleNamespace(compute_loss=lambda *args: args[-1])
    model = SimpleNamespace(head=head, center_sampling_radius=1.5)
    arguments: Any = [{"boxes": scene.boxes}], {}, [scene.squares(1)], scene.levels
    return partial(FCOS.compute_loss, model, *arguments)


class _Work(NamedTuple):
    module: str
    name: str
    make: Make
    #: About the most that any release of the stock code needs.
    bytes_per_pair: float
    inputs: Sequence[Images]
    reads_predictions: bool = True


def _one_image(*counts: int) -> list[Images]:
    return [Images([count]) for count in counts]


def _five_levels() -> list[Images]:
    return [Images([7], strides=_FIVE_LEVELS), Images([1000], 1280, strides=_FIVE_LEVELS)]


_BATCHES = [Images(MOSAIC), Images([*MOSAIC[:-1], 500]), Images([*MOSAIC[1:4], 1000], 1280, 15)]

#: A head holds the pairs of one of its images at a time.
_OF_ONE = 1 / len(MOSAIC)

#: Whole batches come first, since a GPU fuses those.
_WORK = [
    _Work("ultralytics", "TaskAlignedAssigner", _ultralytics, 40, [*_BATCHES, Images([7] * 4)]),
    _Work("mmdet", "RTMDet targets", heads.rtmdet_targets, _OF_ONE * 2000, _BATCHES[:2]),
    _Work("mmdet", "YOLOX losses", heads.mmdet_yolox_losses, _OF_ONE * 1100, _BATCHES[:2]),
    _Work("yolox", "losses", heads.yolox_losses, _OF_ONE * 1100, _BATCHES[:2]),
    _Work(
        "mmdet",
        "RTMDet",
        partial(_mmdet, "DynamicSoftLabelAssigner"),
        2000,
        _one_image(3, 7, 30, 200),
    ),
    _Work("mmdet", "SimOTA", partial(_mmdet, "SimOTAAssigner"), 1100, _one_image(3, 7, 200)),
    _Work("mmdet", "ATSS", partial(_mmdet, "ATSSAssigner"), 40, _five_levels(), False),
    _Work("mmdet", "TOOD", partial(_mmdet, "TaskAlignedAssigner"), 40, _five_levels()),
    _Work("mmdet", "FCOS", _mmdet_fcos, 60, _five_levels(), False),
    _Work("yolox", "SimOTA", _yolox, 1100, _one_image(3, 7, 200)),
    _Work(
        "super_gradients",
        "YOLO-NAS",
        yolo_nas,
        140,
        [Images([7] * 4), Images([*MOSAIC[2:5], 300]), *_BATCHES[:2]],
    ),
    _Work("torchvision", "FCOS", torchvision_fcos, 40, _five_levels(), False),
]
_STEPS = [
    _Work(
        "ultralytics",
        "YOLO26n step",
        _yolo26_step,
        100,
        [Images(MOSAIC, is_trained=False), Images([600] * 4, is_trained=False)],
    ),
    _Work(
        "mmdet",
        "RTMDet-tiny step",
        heads.rtmdet_step,
        _OF_ONE * 2000,
        [Images(MOSAIC, is_trained=False)],
    ),
]


def _contest(work: _Work, images: Images, device: torch.device) -> Contest:
    run = images.in_their_precision(work.make(images, device))
    needs = int(images.pairs * work.bytes_per_pair)

    def patch() -> None:
        tritonsafe.activate()
        run()  # a first call runs the probes

    stock = Contender("stock", run, prepare=tritonsafe.deactivate, needs_bytes=needs)
    return Contest([Contender(OURS, run, prepare=patch), stock], least_rounds=5)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for work in (*_WORK, *_STEPS):
        op, name = "training" if work in _STEPS else "assigners", f"{work.module} {work.name}"
        if importlib.util.find_spec(work.module) is None:
            yield Case(op, name, partial(missing, work.module))
            continue
        for images in work.inputs:
            if not work.reads_predictions:  # so neither training nor precision plays a part
                size = str(images).rpartition(",")[0]
                yield Case(op, f"{name}, {size}", partial(_contest, work, images, device))
                continue
            kinds = [images._replace(is_mixed=is_mixed) for is_mixed in precisions(device)]
            if images.is_trained:
                kinds.append(images._replace(is_trained=False))
            for kind in kinds:
                yield Case(op, f"{name}, {kind}", partial(_contest, work, kind, device))

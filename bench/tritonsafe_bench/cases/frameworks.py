"""Each installed framework's own code, patched and stock."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases import inputs
from tritonsafe_bench.cases.matching import EAGER_BYTES_PER_PAIR
from tritonsafe_bench.contest import MIXED, OURS, Case, Contender, Contest, precisions

Assign = Callable[[Tensor, Tensor], Callable[[], Any]]


def _torchvision(boxes: Tensor, anchors: Tensor) -> Callable[[], Any]:
    from torchvision.models.detection.rpn import RegionProposalNetwork

    network = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, {}, {}, 0.7)
    return lambda: network.assign_targets_to_anchors([anchors], [{"boxes": boxes}])


def _detectron2(boxes: Tensor, anchors: Tensor) -> Callable[[], Any]:
    from detectron2.modeling.matcher import Matcher
    from detectron2.modeling.proposal_generator import RPN
    from detectron2.structures import Boxes, Instances

    network = SimpleNamespace(
        anchor_matcher=Matcher([0.3, 0.7], [0, -1, 1], True),
        anchor_boundary_thresh=-1,
        _subsample_labels=lambda labels: labels,
    )
    image = Instances((inputs.HEIGHT, inputs.WIDTH), gt_boxes=Boxes(boxes))
    return lambda: RPN.label_and_sample_anchors(network, [Boxes(anchors)], [image])


def _mmdet(boxes: Tensor, anchors: Tensor, regions: int = 0) -> Callable[[], Any]:
    is_v2 = importlib.import_module("mmdet").__version__.startswith("2.")
    home = importlib.import_module("mmdet.core" if is_v2 else "mmdet.models.task_modules")
    assigner = home.MaxIoUAssigner(0.7, 0.3, min_pos_iou=0.3, ignore_iof_thr=0.5)
    labels = torch.arange(len(boxes), device=boxes.device)
    ignored = inputs.boxes(regions, seed=1).to(boxes.device)
    arguments: tuple[Any, ...] = (anchors, boxes, ignored, labels)
    if not is_v2:
        truth = SimpleNamespace(bboxes=boxes, labels=labels)
        arguments = SimpleNamespace(priors=anchors), truth, SimpleNamespace(bboxes=ignored)

    def assign() -> Any:
        result = assigner.assign(*arguments)
        return result.gt_inds, result.max_overlaps, result.labels

    return assign


def _assigning(assign: Assign, count: int, proposals: int | None, device: torch.device) -> Contest:
    anchors = inputs.fpn_anchors() if proposals is None else inputs.boxes(proposals, seed=2)
    run = assign(inputs.boxes(count).to(device), anchors.to(device))
    needs = count * len(anchors) * EAGER_BYTES_PER_PAIR
    stock = Contender("stock", run, prepare=tritonsafe.deactivate, needs_bytes=needs)
    return Contest([Contender(OURS, run, prepare=tritonsafe.activate), stock], least_rounds=5)


def _guard_torchvision() -> None:
    tritonsafe.deactivate()
    for name, module in list(sys.modules.items()):
        if name.startswith(("torchvision.models.detection.", "torchvision.ops.")):
            tritonsafe.guard(module)


def _training(count: int, device: torch.device, is_mixed: bool) -> Contest:
    from torchvision.models.detection import FasterRCNN, backbone_utils

    torch.manual_seed(0)
    is_gpu = device.type == "cuda"
    backbone = backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50" if is_gpu else "resnet18", pretrained=False
    )
    side = 800 if is_gpu else 320
    model = FasterRCNN(
        backbone, 2, min_size=side, box_batch_size_per_image=512 if is_gpu else 64
    ).to(device)
    image = torch.rand(3, inputs.HEIGHT, inputs.WIDTH, device=device)
    labels = torch.ones(count, dtype=torch.int64, device=device)
    target = {"boxes": inputs.boxes(count).to(device), "labels": labels}

    def step() -> Any:
        torch.manual_seed(0)
        model.zero_grad()
        with torch.autocast("cuda", enabled=is_mixed):
            losses = list(model([image], [target]).values())
        torch.stack(losses).sum().backward()
        return [loss.detach() for loss in losses]

    def patch() -> None:
        tritonsafe.deactivate()
        tritonsafe.activate()

    contenders = [
        Contender(OURS, step, prepare=patch),
        Contender("stock", step, prepare=tritonsafe.deactivate),
        Contender("stock, guarded", step, prepare=_guard_torchvision),
    ]
    return Contest(contenders, least_rounds=9)


def missing(name: str) -> Contest:
    raise ModuleNotFoundError(f"{name} is not installed")


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    sizes: dict[tuple[str, str, Assign], list[tuple[int, int | None]]] = {
        ("torchvision", "assign_targets_to_anchors", _torchvision): [
            *((count, None) for count in (7, 1, 100, 500)),
            *((count, 2000) for count in (7, 100, 500)),
        ],
        ("detectron2", "label_and_sample_anchors", _detectron2): [
            (7, None),
            (100, None),
            (100, 2000),
        ],
        ("mmdet", "MaxIoUAssigner", _mmdet): [(7, None), (100, None), (100, 2000)],
        ("mmdet", "MaxIoUAssigner, 5 ignore regions", partial(_mmdet, regions=5)): [(100, None)],
    }
    for (name, method, assign), shapes in sizes.items():
        if importlib.util.find_spec(name) is None:
            yield Case("plugins", f"{name} {method}", partial(missing, name))
            continue
        for count, proposals in shapes:
            against = "268,569 anchors" if proposals is None else f"{proposals:,} proposals"
            build = partial(_assigning, assign, count, proposals, device)
            yield Case("plugins", f"{name} {method}, {count} x {against}", build)
    for count in (7, 500):
        case = f"torchvision Faster R-CNN step, {count} boxes"
        for is_mixed in precisions(device):
            build = partial(_training, count, device, is_mixed)
            yield Case("training", case + MIXED if is_mixed else case, build)

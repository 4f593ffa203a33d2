"""The fused assigners. They are not public: the built-in plugins call them, on a GPU only.

Their torch paths build the whole matrices, and are only there for the kernels to be checked with.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, kernel, with_scratch
from tritonsafe._dispatch.registry import Case, Declined, Op
from tritonsafe._ops import samples
from tritonsafe_kernels.dynamic_k import costs
from tritonsafe_kernels.dynamic_k import fallback as dynamic_k
from tritonsafe_kernels.fcos import fallback as fcos
from tritonsafe_kernels.task_aligned import fallback as task_aligned

_CLASSES = 3


def _scene(device: torch.device, count: int, step: int) -> list[Tensor]:
    """Two images' boxes and labels, the points, and their predictions and scores.

    Each image has duplicates, and a box under a cell. The second has whole numbers, and so ties.
    """
    axis = torch.arange(step / 2, 128, step, dtype=torch.float32, device="cpu")
    points = torch.cartesian_prod(axis, axis).flip(1)
    boxes = samples.boxes(2 * count, seed=77).view(2, count, 4)
    boxes[:, 0], boxes[:, 1] = boxes.new_tensor([2, 2, 3, 30]), boxes[:, 2]
    nearest = (points[:, None] - boxes[:, None, :, :2] - 8).abs().sum(3).argmin(2)
    noise = samples.scrambled(2, len(points), 4, below=997).float() / 400 - 1.2
    predicted = boxes.gather(1, nearest[..., None].expand(-1, -1, 4)) + noise
    scores = samples.scrambled(2, len(points), _CLASSES, below=997, seed=5).float() / 1000 + 0.001
    boxes[1], predicted[1], scores[1] = boxes[1].round(), points.repeat(1, 2), 0.25
    predicted[1] += predicted.new_tensor([-12, -12, 12, 12])
    labels = samples.scrambled(2, count, below=_CLASSES)
    return [x.to(device) for x in (boxes, labels, points, predicted, scores)]


def _padded(scene: list[Tensor], is_rotated: bool) -> task_aligned.Batch:
    boxes, labels, points, predicted, scores = scene
    is_real = torch.ones_like(labels, dtype=torch.bool)
    is_real[0, -1] = False
    batch = task_aligned.Batch(scores, predicted, points, labels, is_real, boxes)
    if not is_rotated:
        return batch
    corners = boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]].view(2, -1, 4, 2)
    return batch._replace(
        predicted=predicted[..., [0, 1, 2, 3, 0]],
        boxes=boxes[..., [0, 1, 2, 3, 0]],
        outlines=corners + corners.flip(3) * corners.new_tensor([0.1, -0.1]),
        rotated_iou=lambda own, other: 1 / (1 + (own - other).abs().amax(1)),
    )


def _padded_like(batch: task_aligned.Batch, rules: task_aligned.Rules) -> Iterator[Arguments]:
    sample = _padded(_scene(batch.boxes.device, 5, 7), batch.outlines is not None)
    sample = sample._replace(scores=sample.scores.to(batch.scores.dtype))
    yield sample, rules._replace(background=min(rules.background, _CLASSES))


def _task_aligned_calls(device: torch.device, count: int, step: int) -> Iterator[Any]:
    scene, rules = _scene(device, count, step), task_aligned.Rules(10, 1.0, 2.0, 1e-9)
    yolo = rules._replace(is_complete=True, growth=(8, 16), k=7, second_k=2, adds_eps_last=True)
    nas = rules._replace(compares_all_pairs=True, divides_first=True, background=_CLASSES)
    yield "CIoU, a second top-k", (_padded(scene, False), yolo)
    yield "all pairs", (_padded(scene, False), nas)
    yield "rotated", (_padded(scene, True), rules)


def _listed(scene: list[Tensor], is_soft: bool) -> costs.Batch:
    boxes, labels, points, predicted, scores = scene
    images = torch.arange(2, device=boxes.device).repeat_interleave(boxes.shape[1])
    images[boxes.shape[1] - 1] = -1
    low, high = boxes.flatten(0, 1).split(2, 1)
    return costs.Batch(
        images=images,
        labels=labels.flatten(),
        corners=boxes.flatten(0, 1),
        centres=(low + high) / 2,
        areas=(high - low).prod(1),
        priors=torch.cat([points, torch.full_like(points, 12)], 1),
        is_valid=predicted[..., 0] < 100,
        predicted_areas=(predicted[..., 2:] - predicted[..., :2]).prod(2),
        predicted=predicted,
        scores=scores * 8 - 6 if is_soft else scores,
    )


def _listed_like(batch: costs.Batch, rules: costs.Rules) -> Iterator[Arguments]:
    yield _listed(_scene(batch.labels.device, 5, 7), rules.is_soft), rules


def _dynamic_k_calls(device: torch.device, count: int, step: int) -> Iterator[Any]:
    scene, rules = _scene(device, count, step), costs.Rules(False, 10, 3.0, 1e-7, penalty=1e5)
    yield "SimOTA", (_listed(scene, False), rules)
    yield "float16", (_listed(scene, False), rules._replace(rounding=torch.half, needs_box=False))
    yield "soft labels", (_listed(scene, True), costs.Rules(True, 13, 3.0, 1e-7, 1e-6, 3.0))


def _fcos_calls(device: torch.device, count: int, step: int) -> Iterator[Any]:
    (_, boxes), _, points, _, _ = _scene(device, count, step)
    limits = samples.scrambled(len(points), 3, below=12).to(points) + points.new_tensor([4, 0, 16])
    for name, is_mmdet in (("mmdet", True), ("torchvision", False)):
        yield name, (boxes, points, limits, is_mmdet)
    boxes = boxes.clone()
    boxes[3, 0] = math.nan
    yield "NaN", (boxes, points, limits, False)


def _fcos_like(boxes: Tensor, *rest: Any) -> Iterator[Arguments]:
    return ((*args[:3], rest[-1]) for _, args in _fcos_calls(boxes.device, 5, 7))


def _op(
    name: str,
    reference: Callable[..., Any],
    fused: Callable[..., Any],
    calls: Callable[[torch.device, int, int], Iterator[Any]],
    check_inputs: Callable[..., Iterator[Arguments]],
) -> Op:
    def run(*args: Any) -> Any:
        if (found := fused(*args)) is None:
            raise Declined("the batch has NaN, a huge number, or boxes that meet too few anchors")
        return found

    def call(like: Tensor, args: Arguments, backend: str) -> Any:
        return op(backend, like.device, *args)

    def cases(device: torch.device, full_size: bool) -> Iterator[Case]:
        for case, args in calls(device, *((300, 1) if full_size else (4, 8))):
            yield Case(
                case, partial(call, torch.empty(0, device=device), args), partial(reference, *args)
            )

    op = Op(
        name,
        reference,
        kernel(run, check_inputs=check_inputs, oldest_triton=(2, 1)),
        samples=lambda device: (args for _, args in calls(device, 4, 8)),
        cases=cases,
        is_public=False,
    )
    return op


TASK_ALIGNED = _op(
    "task_aligned",
    task_aligned.assign,
    launcher("task_aligned", "assign"),
    _task_aligned_calls,
    _padded_like,
)
DYNAMIC_K = _op(
    "dynamic_k",
    with_scratch(dynamic_k.assign),
    with_scratch(launcher("dynamic_k", "assign")),
    _dynamic_k_calls,
    _listed_like,
)
FCOS = _op("fcos", fcos.match, launcher("fcos", "match"), _fcos_calls, _fcos_like)

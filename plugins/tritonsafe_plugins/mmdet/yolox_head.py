"""`multi_apply(self._get_targets_single, ...)` in mmdet 3's `YOLOXHead`, in fused kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Iterable

import torch
from torch import Tensor

from tritonsafe.experimental import (
    DYNAMIC_K,
    KnownCode,
    Recognizer,
    Runner,
    Traits,
    fused,
    with_fallback,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import fused_heads, memory
from tritonsafe_plugins.common.installed import Function, without_no_grad
from tritonsafe_plugins.mmdet import dynamic_k, heads, sim_ota
from tritonsafe_plugins.mmdet.heads import HeadCall


@dataclass(eq=False)
class YoloxCall(HeadCall):
    """Its function is `_get_targets_single`."""

    model = memory.SIM_OTA
    assign_call = sim_ota.SimOtaCall
    assign_recognizer = sim_ota.RECOGNIZER

    #: `(images, anchors, 4)`: each cell's corner, and its strides.
    priors: Tensor
    #: `(images, anchors)` logits.
    objectness: Tensor

    def stock(self) -> Any:
        predictions = self.priors, self.scores, self.predicted, self.objectness
        multi_apply = self.function.__globals__["multi_apply"]
        single = partial(self.function, self.owner)
        return multi_apply(single, *predictions, self.truth, self.metas, self.ignored)


def _topk_sizes(call: YoloxCall) -> Iterable[int]:
    sizes = heads.topk_sizes(call, most=getattr(call.owner.assigner, "candidate_topk", 0))
    cells = call.predicted.shape[:2]
    is_usual = (
        call.objectness.shape == cells
        and call.objectness.dtype == call.scores.dtype
        and call.priors.shape == (*cells, 4)
    )
    return sizes if is_usual else ()


def _functions(call: YoloxCall) -> dict[str, Any]:
    return {**heads.functions(call), "multi_apply": call.function.__globals__["multi_apply"]}


def _probes(call: YoloxCall, _: Traits, device: torch.device) -> list[YoloxCall]:
    small, priors = heads.with_scenes(call, device)
    points, strides = priors.split(2, 1)
    priors = torch.cat([points - strides / 2, strides], 1).repeat(len(small.truth), 1, 1)
    return [replace(small, priors=priors, objectness=small.scores[..., 0].roll(1, 1))]


_RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "yolox_head"),
    functions=_functions,
    attributes=("num_classes", "use_l1"),
    settings=heads.assigner_settings,
    ignored=dynamic_k.CONSTANTS,
    probes=_probes,
)


@fused(DYNAMIC_K, _RECOGNIZER, _topk_sizes, after=heads.count_each_image)
@torch.no_grad()
def targets_fused(call: YoloxCall, _: Traits) -> tuple[list[Any], ...]:
    """For each image: its foreground, targets for classes, objects, boxes and L1, and its count."""
    head, assigner, logits, priors = call.owner, call.owner.assigner, call.scores, call.priors
    chances = logits.sigmoid().mul_(call.objectness.sigmoid()[..., None]).sqrt_()
    corner, strides = priors[0].split(2, 1)
    of_assigner = call.of_assigner()
    assert isinstance(of_assigner, sim_ota.SimOtaCall)
    traits = sim_ota.RECOGNIZER.listed_traits(of_assigner)
    found, _numbers = heads.assign(
        replace(call, scores=chances),
        priors=torch.cat([corner + strides * 0.5, assigner.center_radius * strides], 1),
        is_valid=torch.ones_like(call.objectness, dtype=torch.bool),
        is_soft=False,
        most=assigner.candidate_topk,
        class_weight=assigner.cls_weight,
        penalty=dynamic_k.penalty(of_assigner, traits),
    )
    differences = (priors != priors[0]).sum()[None]
    *counts, differ = torch.cat([found.is_foreground.sum(1), differences]).tolist()
    if differ:
        raise Mismatch("the images have priors of their own")

    won = fused_heads.flat_nonzero(found.is_foreground, sum(counts))
    labels, ious = found.labels.view(-1)[won], found.weights.view(-1)[won]
    boxes, offsets = found.corners.view(-1, 4)[won], logits.new_zeros((len(won), 4))
    if head.use_l1:
        offsets = head._get_l1_target(offsets, boxes, priors.flatten(0, 1)[won])

    def of_images(targets: Tensor) -> list[Tensor]:
        parts = zip(targets.split(counts), call.truth)
        return [x if len(truth.bboxes) else x.to(logits.dtype) for x, truth in parts]

    classes = of_images(fused_heads.class_targets(labels, ious, head.num_classes))
    objects = list(found.is_foreground[..., None].to(logits.dtype))
    return list(found.is_foreground), classes, objects, of_images(boxes), of_images(offsets), counts


_RUNNER: Runner[YoloxCall] = Runner([targets_fused])


def in_place_of(multi_apply: Function) -> Function:
    """The patch's handler."""
    return with_fallback(_multi_apply, multi_apply)


def _multi_apply(stock: Function, single: Any, *args: Any, **options: Any) -> Any:
    as_called = partial(stock, single, *args, **options)
    head = getattr(single, "__self__", None)
    if options or len(args) != 7 or head is None:
        return as_called()
    priors, scores, predicted, objectness, truth, metas, ignored = args
    function = without_no_grad(single.__func__)
    call = YoloxCall(function, head, scores, predicted, truth, metas, ignored, priors, objectness)
    return _RUNNER.run(call, as_called)

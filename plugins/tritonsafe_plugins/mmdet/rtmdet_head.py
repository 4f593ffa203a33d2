"""`RTMDetHead.get_targets` for a whole batch, in fused kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import DYNAMIC_K, KnownCode, Recognizer, Traits, fused
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.layout import device_table
from tritonsafe_plugins.common import fused_heads, memory, scenes
from tritonsafe_plugins.mmdet import dynamic_k, heads, soft_label
from tritonsafe_plugins.mmdet.heads import HeadCall


@dataclass(eq=False)
class RtmdetCall(HeadCall):
    model = memory.RTMDET
    assign_call = soft_label.SoftLabelCall
    assign_recognizer = soft_label.RECOGNIZER

    #: For each image and level: its `(n, 4)` anchors, and whether each is valid.
    anchors: Sequence[Sequence[Tensor]]
    flags: Sequence[Sequence[Tensor]]
    #: Whether the targets are for all the anchors, and not only the valid ones.
    unmaps: bool
    #: The caller's own two lists. Stock leaves each image's levels joined in them.
    callers_lists: tuple[list[Any], list[Any]]
    #: What `targets_fused` has made for them.
    joined: tuple[list[Tensor], list[Tensor]] | None = None

    def stock(self) -> Any:
        predictions = self.scores, self.predicted, list(self.anchors), list(self.flags)
        truth = self.truth, self.metas, self.ignored
        return self.function(self.owner, *predictions, *truth, self.unmaps)

    def comparable(self, result: Any) -> Any:
        return result and (result[:-1], [dict(sorted(vars(x).items())) for x in result[-1]])


def read(
    function: FunctionType,
    head: Any,
    scores: Tensor,
    predicted: Tensor,
    anchors: list[Any],
    flags: list[Any],
    truth: Sequence[Any],
    metas: Sequence[Any],
    ignored: Sequence[Any] | None = None,
    unmaps: bool = True,
) -> RtmdetCall:
    batch = scores, predicted, truth, metas, ignored
    return RtmdetCall(function, head, *batch, list(anchors), list(flags), unmaps, (anchors, flags))


def _topk_sizes(call: RtmdetCall) -> Iterable[int]:
    sizes = heads.topk_sizes(call, most=getattr(call.owner.assigner, "topk", 0))
    levels = call.anchors[0]
    is_usual = (
        sizes
        and call.unmaps
        and len(call.anchors) == len(call.flags) == len(call.metas) == len(call.predicted)
        and all(x is levels for x in call.anchors)
        and all(x.dtype == torch.float32 and x.shape[1:] == (4,) for x in levels)
        and sum(map(len, levels)) == call.predicted.shape[1]
    )
    return sizes if is_usual else ()


def _settings(call: RtmdetCall) -> Hashable:
    options = call.owner.train_cfg
    return heads.assigner_settings(call), options.get("allowed_border"), options.get("pos_weight")


def _probes(call: RtmdetCall, _: Traits, device: torch.device) -> list[RtmdetCall]:
    small, priors = heads.with_scenes(call, device)
    flags = [(priors[:, 0] < width).split(scenes.LEVELS) for width in (256, 200, 130, 90)]
    anchors = [priors.split(scenes.LEVELS)] * len(flags)
    return [replace(small, anchors=anchors, flags=flags, unmaps=True)]


_RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "rtmdet_head"),
    functions=heads.functions,
    attributes=("num_classes",),
    settings=_settings,
    ignored=dynamic_k.CONSTANTS,
    probes=_probes,
)


def _as_stock_would(call: RtmdetCall) -> None:
    heads.count_each_image(call)
    for own, joined in zip(call.callers_lists, call.joined or ()):
        own[:] = joined


@fused(DYNAMIC_K, _RECOGNIZER, _topk_sizes, after=_as_stock_would)
@torch.no_grad()
def targets_fused(call: RtmdetCall, _: Traits) -> tuple[list[Any], ...]:
    """For each level: anchors, labels, their weights, boxes and IoUs. Then each image's sample."""
    head, images = call.owner, len(call.truth)
    priors = torch.cat(list(call.anchors[0]))
    flags = torch.cat([level for image in call.flags for level in image]).view(images, -1)
    call.joined = [priors] * images, list(flags)
    is_valid = _inside(call, priors, flags)

    found, numbers = heads.assign(
        call,
        priors,
        is_valid,
        _centres_of_masks(call),
        is_soft=True,
        most=head.assigner.topk,
        soft_radius=head.assigner.soft_center_radius,
    )
    weights = is_valid.float()
    if head.train_cfg["pos_weight"] > 0:
        weights.masked_fill_(found.is_foreground, head.train_cfg["pos_weight"])
    anchors = torch.where(is_valid[..., None], priors, 0)
    targets = anchors, found.labels, weights, found.corners, found.weights
    levels = [len(level) for level in call.anchors[0]]
    samples = _samples(call, found, numbers, priors, is_valid)
    return (*(list(x.split(levels, 1)) for x in targets), samples)


def _centres_of_masks(call: RtmdetCall) -> Tensor | None:
    """`(boxes, 2)`, if the batch has masks."""
    if not any("masks" in x for x in call.truth):
        return None
    images = (call.of_assigner(boxes=x.bboxes, masks=x.get("masks")) for x in call.truth if len(x))
    return torch.cat([soft_label.centres(image) for image in images])


def _inside(call: RtmdetCall, priors: Tensor, flags: Tensor) -> Tensor:
    """`(images, anchors)`: those of the valid `flags` that are within the allowed border too."""
    border = call.owner.train_cfg["allowed_border"]
    if border < 0:
        return flags
    sides = [side for meta in call.metas for side in meta["img_shape"][:2]]
    shapes = device_table(sides, priors.device).view(-1, 2).split(1, 1)
    return call.function.__globals__["anchor_inside_flags"](priors, flags, shapes, border)


def _samples(
    call: RtmdetCall, found: Any, numbers: Tensor, priors: Tensor, is_valid: Tensor
) -> list[Any]:
    """What the sampler gives for each image, which numbers only the valid anchors.

    `priors` is `(anchors, 4)`, and `is_valid` is `(images, anchors)`.
    """
    chosen = torch.stack([found.is_foreground, is_valid & ~found.is_foreground])
    positives, negatives = chosen.sum(2).tolist()
    if not all(map(max, positives, negatives)):
        raise Mismatch("an image has no valid anchor")
    counts, images = [*positives, *negatives], len(positives)
    cells = fused_heads.flat_nonzero(chosen, sum(counts)) % is_valid.numel()
    inds = (is_valid.cumsum(1).view(-1)[cells] - 1).split(counts)
    own_priors, won = priors[cells % len(priors)].split(counts), cells[: sum(positives)]
    of_positives = {
        "pos_is_gt": torch.zeros_like(won, dtype=torch.uint8),
        "pos_assigned_gt_inds": numbers[found.box.view(-1)[won]],
        "pos_gt_labels": found.labels.view(-1)[won],
        "pos_gt_bboxes": found.corners.view(-1, 4)[won],
    }
    fields = {name: x.split(positives) for name, x in of_positives.items()}
    fields.update(pos_inds=inds[:images], pos_priors=own_priors[:images])
    fields.update(neg_inds=inds[images:], neg_priors=own_priors[images:])
    kind = call.owner.sampler.sample.__globals__["SamplingResult"]
    samples = [object.__new__(kind) for _ in range(images)]
    for image, sample in enumerate(samples):
        some, others = max(positives[image], 1), max(negatives[image], 1)
        vars(sample).update(
            {name: parts[image] for name, parts in fields.items()},
            num_pos=some,
            num_neg=others,
            avg_factor=some,
            avg_factor_with_neg=False,
            num_gts=len(call.truth[image].bboxes),
        )
    return samples

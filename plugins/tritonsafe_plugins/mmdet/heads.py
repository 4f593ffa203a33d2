"""The targets of a whole batch, for `RTMDetHead` and mmdet 3's `YOLOXHead`."""

from __future__ import annotations

import functools
from typing import Any, Callable, ClassVar, Iterator

import torch
from torch import Tensor

from tritonsafe._patches.fallback import PatchLadder
from tritonsafe._patches.usage import current_call
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.dynamic_k.costs import Batch, Rules
from tritonsafe_kernels.layout import device_table
from tritonsafe_plugins.common import scenes
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.dynamic_k import memory
from tritonsafe_plugins.common.dynamic_k.fused import (
    FusedHead,
    class_targets,
    places_of,
    without_no_grad,
)
from tritonsafe_plugins.common.fused import NARROW
from tritonsafe_plugins.mmdet.dynamic_k import SimOta, SoftLabel

#: The least union of `bbox_overlaps`.
_LEAST_UNION = 1e-6


def _areas(corners: Tensor) -> Tensor:
    sides = corners[..., 2:] - corners[..., :2]
    return (sides[..., 0] * sides[..., 1]).float()


class _Head(FusedHead):
    """It is also given the `scores`, and the `truth` of each image."""

    helpers, unread = "_get_targets_single _get_l1_target", "EPS INF"
    attributes = "num_classes use_l1"

    #: The adapter of its assigner, and the assigner's name for the number of IoUs that give k.
    kind: ClassVar[type[SoftLabel | SimOta]]
    most_is: ClassVar[str]

    @functools.cached_property
    def assigner(self) -> Any:
        return self.kind(type(self.owner.assigner).assign, self.owner.assigner)

    def code(self) -> dict[str, Any]:
        sample, scope = self.owner.sampler.sample, self.assigner.method.__globals__
        results = scope.get("AssignResult"), sample.__globals__.get("SamplingResult")
        return {
            **{name: x for name, x in self.assigner.code().items() if name != "target"},
            "assign": self.owner.assigner.assign,
            "sample": sample,
            **{name: x.__init__ for name, x in zip(("AssignResult", "SamplingResult"), results)},
            **super().code(),
        }

    def settings(self) -> Any:
        return super().settings(), self.assigner.settings()

    def box_counts(self, given: Given) -> list[int]:
        return [len(x.bboxes) for x in given.truth]

    def shape(self, given: Given) -> tuple[int, ...]:
        return len(given.truth), max(self.box_counts(given)), given.predicted.shape[1]

    def most(self, given: Given) -> int:
        assigner, (images, anchors, _) = self.owner.assigner, given.predicted.shape
        device, truth = given.predicted.device, [(x.bboxes, x.labels) for x in given.truth]
        is_usual = (
            (given.scores.shape, given.predicted.shape[2], len(truth))
            == ((images, anchors, self.owner.num_classes), 4, images)
            and given.scores.dtype in NARROW
            and all(
                isinstance(boxes, Tensor)
                and (boxes.shape, boxes.dtype) == ((*labels.shape, 4), torch.float32)
                and (labels.dim(), labels.dtype) == (1, torch.int64)
                and boxes.device == labels.device == device
                for boxes, labels in truth
            )
            and getattr(getattr(assigner, "iou_calculator", None), "dtype", "fp16") != "fp16"
            and min(getattr(assigner, name, 0) for name in ("iou_weight", "cls_weight")) >= 0
        )
        return getattr(assigner, self.most_is, 0) if is_usual and any(self.box_counts(given)) else 0

    def probe_of_batch(self) -> Given:
        every, kind = scenes.with_an_empty_image(self.probe_device), self.scope["InstanceData"]
        return Given(
            scores=torch.stack([x.scores.logit() for x in every]),
            predicted=torch.stack([x.predicted for x in every]),
            priors=torch.cat([every[0].points, every[0].strides[:, None].expand(-1, 2)], 1),
            truth=[kind(bboxes=x.boxes, labels=x.labels) for x in every],
            metas=[{"img_shape": (scenes.SIDE, scenes.SIDE)}] * len(every),
            owner=self.twin(),
        )

    @property
    def scope(self) -> Any:
        return self.method.__globals__

    def assign(self, given: Given, priors: Tensor, is_valid: Tensor, **rules: Any) -> Any:
        """The kernels' targets, and each box's number in its image."""
        counts, device = self.box_counts(given), priors.device
        table = [image for image, count in enumerate(counts) for _ in range(count)]
        table += (number for count in counts for number in range(count))
        images, numbers = device_table(table, device).view(2, -1)
        corners = torch.cat([x.bboxes for x in given.truth])
        batch = Batch(
            images=images,
            labels=torch.cat([x.labels for x in given.truth]),
            corners=corners,
            centres=(corners[:, :2] + corners[:, 2:]) / 2
            if given.centres is None
            else given.centres,
            areas=_areas(corners),
            priors=priors.float(),
            is_valid=is_valid,
            predicted_areas=_areas(given.predicted),
            predicted=given.predicted.float(),
            scores=given.scores,
        )
        assigner = self.owner.assigner
        rules.update(most=getattr(assigner, self.most_is), iou_weight=assigner.iou_weight)
        rules.update(eps=self.assigner.constant("EPS"), least_union=_LEAST_UNION)
        return self.launch(batch, Rules(**rules)), numbers


class RtmdetTargets(_Head):
    """`get_targets`. It is also given each image's `anchors` and valid `flags`, level by level."""

    table, need, kind, most_is = "mmdet:rtmdet_head", memory.RTMDET, SoftLabel, "topk"

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        """Stock joins the levels in its caller's lists, and a trial may call it more than once."""
        self.lists = anchors, flags = given.anchors, given.flags
        given = given.but(anchors=[*anchors], flags=[*flags])

        def afresh() -> Any:
            anchors[:], flags[:] = given.anchors, given.flags
            return as_called()

        return super().run(given, afresh)

    def finish(self, given: Given) -> None:
        super().finish(given)
        self.lists[0][:], self.lists[1][:] = self.joined

    def stock(self, given: Given) -> Any:
        return super().stock(given.but(anchors=[*given.anchors], flags=[*given.flags]))

    def settings(self) -> Any:
        return super().settings(), *map(self.owner.train_cfg.get, ("allowed_border", "pos_weight"))

    def most(self, given: Given) -> int:
        levels, (images, anchors, _) = given.anchors[0], given.predicted.shape
        is_usual = (
            given.unmaps
            and len(given.anchors) == len(given.flags) == len(given.metas) == images
            and all(x is levels for x in given.anchors)
            and all(x.dtype == torch.float32 and x.shape[1:] == (4,) for x in levels)
            and sum(map(len, levels)) == anchors
        )
        return super().most(given) if is_usual else 0

    def comparable(self, result: Any) -> Any:
        return result and (result[:-1], [dict(sorted(vars(x).items())) for x in result[-1]])

    def probes(self) -> Iterator[tuple[Given]]:
        given = self.probe_of_batch()
        flags = [(given.priors[:, 0] < width).split(scenes.LEVELS) for width in (256, 200, 130, 90)]
        yield (given.but(anchors=[given.priors.split(scenes.LEVELS)] * len(flags), flags=flags),)

    @torch.no_grad()
    def ours(self, given: Given) -> Any:
        priors, images = torch.cat(given.anchors[0]), len(given.truth)
        flags = torch.cat([level for image in given.flags for level in image]).view(images, -1)
        self.joined = [priors] * images, list(flags)
        is_valid, options = self._inside(given, priors, flags), self.owner.train_cfg
        if any("masks" in x for x in given.truth):
            own = (Given(boxes=x.bboxes, masks=x.get("masks")) for x in given.truth if len(x))
            given = given.but(centres=torch.cat([*map(self.assigner.centres, own)]))
        radius = self.owner.assigner.soft_center_radius
        found, numbers = self.assign(given, priors, is_valid, is_soft=True, soft_radius=radius)
        weights = is_valid.float()
        if options["pos_weight"] > 0:
            weights.masked_fill_(found.is_foreground, options["pos_weight"])
        anchors = torch.where(is_valid[..., None], priors, 0)
        targets = anchors, found.labels, weights, found.corners, found.weights
        levels = [len(level) for level in given.anchors[0]]
        samples = self._samples(given, found, numbers, priors, is_valid)
        return (*(list(x.split(levels, 1)) for x in targets), samples)

    def _inside(self, given: Given, priors: Tensor, flags: Tensor) -> Any:
        border = self.owner.train_cfg["allowed_border"]
        if border < 0:
            return flags
        sides = [side for meta in given.metas for side in meta["img_shape"][:2]]
        shapes = device_table(sides, priors.device).view(-1, 2).split(1, 1)
        return self.scope["anchor_inside_flags"](priors, flags, shapes, border)

    def _samples(
        self, given: Given, found: Any, numbers: Tensor, priors: Tensor, is_valid: Tensor
    ) -> list[Any]:
        """What the sampler gives for each image, which numbers only the valid anchors."""
        chosen = torch.stack([found.is_foreground, is_valid & ~found.is_foreground])
        positives, negatives = chosen.sum(2).tolist()
        if not all(map(max, positives, negatives)):
            raise Mismatch("an image has no valid anchor")
        counts, images = [*positives, *negatives], len(positives)
        cells = places_of(chosen, sum(counts)) % is_valid.numel()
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
        kind = self.owner.sampler.sample.__globals__["SamplingResult"]
        samples = [object.__new__(kind) for _ in range(images)]
        for image, sample in enumerate(samples):
            some, others = max(positives[image], 1), max(negatives[image], 1)
            vars(sample).update(
                {name: parts[image] for name, parts in fields.items()},
                num_pos=some,
                num_neg=others,
                avg_factor=some,
                avg_factor_with_neg=False,
                num_gts=len(given.truth[image].bboxes),
            )
        return samples


class YoloxTargets(_Head):
    """`multi_apply(self._get_targets_single, ...)`, which gives a list for each of its results."""

    table, need, kind, most_is = "mmdet:yolox_head", memory.SIM_OTA, SimOta, "candidate_topk"

    _ARGUMENTS = "priors", "scores", "predicted", "objectness", "truth", "metas", "ignored"

    @classmethod
    def in_place_of(cls, multi_apply: Any) -> Any:
        """The handler for a patch."""
        usage = current_call().usage

        def apply(single: Any, *args: Any, **extra: Any) -> Any:
            stock = functools.partial(multi_apply, single, *args, **extra)
            head = getattr(single, "__self__", None)
            if extra or len(args) != len(cls._ARGUMENTS) or head is None:
                return stock()
            adapter = cls(without_no_grad(single.__func__), head)
            given = Given(**dict(zip(cls._ARGUMENTS, args)), owner=head)
            ours = functools.partial(adapter.run, given, stock)
            return PatchLadder(usage, args).run("the batch's targets", ours, stock)

        return apply

    def code(self) -> dict[str, Any]:
        return {**super().code(), "multi_apply": self.scope["multi_apply"]}

    def most(self, given: Given) -> int:
        objectness, cells = given.objectness, given.predicted.shape[:2]
        is_usual = (objectness.shape, objectness.dtype) == (cells, given.scores.dtype)
        return super().most(given) if is_usual and given.priors.shape == (*cells, 4) else 0

    def stock(self, given: Given) -> Any:
        arguments = (getattr(given, name) for name in self._ARGUMENTS)
        return self.scope["multi_apply"](functools.partial(self.method, given.owner), *arguments)

    def probes(self) -> Iterator[tuple[Given]]:
        given = self.probe_of_batch()
        points, strides = given.priors.split(2, 1)
        priors = torch.cat([points - strides / 2, strides], 1).repeat(len(given.truth), 1, 1)
        objectness, ignored = given.scores[..., 0].roll(1, 1), [None] * len(priors)
        yield (given.but(priors=priors, objectness=objectness, ignored=ignored),)

    @torch.no_grad()
    def ours(self, given: Given) -> Any:
        head, assigner, logits, priors = (
            given.owner,
            self.owner.assigner,
            given.scores,
            given.priors,
        )
        chances = logits.sigmoid().mul_(given.objectness.sigmoid()[..., None]).sqrt_()
        corner, strides = priors[0].split(2, 1)
        found, _ = self.assign(
            given.but(scores=chances),
            torch.cat([corner + strides * 0.5, assigner.center_radius * strides], 1),
            torch.ones_like(given.objectness, dtype=torch.bool),
            is_soft=False,
            class_weight=assigner.cls_weight,
            penalty=self.assigner.constant("INF"),
        )
        differences = (priors != priors[0]).sum()[None]
        *counts, differ = torch.cat([found.is_foreground.sum(1), differences]).tolist()
        if differ:
            raise Mismatch("the images have priors of their own")
        won = places_of(found.is_foreground, sum(counts))
        labels, ious = found.labels.view(-1)[won], found.weights.view(-1)[won]
        boxes, offsets = found.corners.view(-1, 4)[won], logits.new_zeros((len(won), 4))
        if head.use_l1:
            offsets = head._get_l1_target(offsets, boxes, priors.flatten(0, 1)[won])

        def of_images(targets: Tensor) -> list[Tensor]:
            parts = zip(targets.split(counts), given.truth)
            return [x if len(truth.bboxes) else x.to(logits.dtype) for x, truth in parts]

        classes = of_images(class_targets(labels, ious, head.num_classes))
        objects = list(found.is_foreground[..., None].to(logits.dtype))
        masks = list(found.is_foreground)
        return masks, classes, objects, of_images(boxes), of_images(offsets), counts

"""The substitute for `TaskAlignedAssigner`. Overlaps come from the installed code, a fork's too."""

from __future__ import annotations

import contextlib
import copy
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe._code import fingerprint
from tritonsafe.plugin import count_boxes, report_repair
from tritonsafe_kernels.errors import is_out_of_memory
from tritonsafe_plugins._adapters.ultralytics import candidates, releases, run
from tritonsafe_plugins._families import lists
from tritonsafe_plugins._families import scenes as probes
from tritonsafe_plugins._families import stock_memory as _stock_memory
from tritonsafe_plugins._families.assigner import Assigner, class_of, names_in, require_float32
from tritonsafe_plugins._families.task_aligned import algorithm as task_aligned
from tritonsafe_plugins._families.task_aligned.algorithm import Pairs

_STEPS = (
    "get_pos_mask",
    "select_candidates_in_gts",
    "get_box_metrics",
    "select_topk_candidates",
    "select_highest_overlaps",
    "get_targets",
)

#: What the stock IoU functions need for each pair.
_IOU_BYTES = 200


def assign(stock: Any, assigner: Any, *args: Any, **extra: Any) -> Any:
    as_called = partial(stock, assigner, *args, **extra)
    if len(args) != 6 or not all(isinstance(x, Tensor) for x in args) or args[4].dim() != 3:
        return as_called()
    run.check_data_set(assigner)
    count_boxes(args[4].shape[1])
    substitute = _TaskAligned(stock, assigner)
    return substitute(assigner, _Batch(*args, extra), args[0], as_called=as_called)


def count_if_empty(stock: Any, assigner: Any, *args: Any, **extra: Any) -> Any:
    """A batch with no boxes never reaches `_forward`."""
    if len(args) == 6 and getattr(args[4], "shape", ())[1:2] == (0,):
        count_boxes(0)
    return stock(assigner, *args, **extra)


def example(stock: Any) -> Assigner:
    return _TaskAligned(stock, class_of(stock)())


class _Batch:
    def __init__(
        self,
        scores: Tensor,
        predicted: Tensor,
        points: Tensor,
        labels: Tensor,
        boxes: Tensor,
        mask: Tensor,
        extra: dict[str, Any],
    ) -> None:
        self.scores, self.predicted, self.points = scores, predicted, points
        self.labels, self.boxes, self.mask, self.extra = labels, boxes, mask, extra
        self.tensors = scores, predicted, points, labels, boxes, mask
        self.shape = (*boxes.shape[:2], len(points))

    @property
    def is_real(self) -> Tensor:
        return self.mask[..., 0].bool()

    def part(self, images: slice, boxes: slice) -> _Batch:
        """The extra arguments are per image, and per box too if their names start with `gt_`."""
        extra = {
            name: x[images, boxes] if name.startswith("gt_") else x[images]
            for name, x in self.extra.items()
        }
        labels, own, mask = (x[images, boxes] for x in (self.labels, self.boxes, self.mask))
        scores, predicted = self.scores[images], self.predicted[images]
        return _Batch(scores, predicted, self.points, labels, own, mask, extra)


@contextlib.contextmanager
def _sized(assigner: Any, images: int, boxes: int) -> Iterator[None]:
    """Stock reads the batch's size from the assigner, and a copy would lose a fork's state."""
    before = {name: getattr(assigner, name, None) for name in ("bs", "n_max_boxes")}
    vars(assigner).update(bs=images, n_max_boxes=boxes)
    try:
        yield
    finally:
        vars(assigner).update(before)


def _similarity(boxes: Tensor, predicted: Tensor) -> Tensor:
    """The probes' IoU, since a fork's may keep a running mean. Sixteenths have exact powers."""
    return (16 - (boxes - predicted).abs().sum(-1) / 6).floor().clamp(min=0) / 16


class _TaskAligned(Assigner):
    """The arguments are an assigner, a batch, and a tensor on the batch's device."""

    def __init__(self, method: Any, assigner: Any) -> None:
        self.method, self.assigner = method, assigner
        #: Each step's definitions, the subclass's first.
        self.steps = {
            name: [getattr(kind, name) for kind in type(assigner).__mro__ if name in vars(kind)]
            for name in _STEPS
        }
        metrics = self.steps["get_box_metrics"]
        self.metric_names = names_in(metrics[-1]) if metrics else ()
        #: Before 8.0.52 the IoU of every pair was computed, and could win a contested anchor.
        self.compares_all = "bool" not in self.metric_names
        #: From 8.4.134 the metric is computed on a list of pairs, as ours is.
        self.uses_lists = "nonzero" in self.metric_names
        self.is_rotated = any("Rotated" in kind.__name__ for kind in type(assigner).__mro__)
        if self.compares_all:
            self.bytes_per_pair = _stock_memory.YOLO_BEFORE_8_0_52.per_pair
        elif self.is_rotated:
            self.bytes_per_pair = _stock_memory.YOLO_ROTATED.per_pair
        elif self.uses_lists and len(metrics) == 1:
            self.bytes_per_pair = _stock_memory.YOLO.per_pair
        else:  # the segment assigner has a metric of its own
            self.bytes_per_pair = _stock_memory.YOLO_BEFORE_8_4_134.per_pair

    @property
    def known(self) -> Any:  # type: ignore[override]
        return releases.BEFORE_8_0_52 if self.compares_all else releases.KNOWN

    def code(self) -> dict[str, Any]:
        code = {"forward": self.method}
        for name, definitions in self.steps.items():
            if definitions:
                code[name] = getattr(self.assigner, name)
            code.update({f"{'super().' * n}{name}": f for n, f in enumerate(definitions) if n})
        return code

    def settings(self) -> tuple[Any, ...]:
        names = (
            "topk",
            "topk2",
            "num_classes",
            "alpha",
            "beta",
            "eps",
            "stride",
            "stride_val",
            "level_range",
        )
        return (type(self.assigner), *(repr(getattr(self.assigner, name, None)) for name in names))

    def shape(self, assigner: Any, batch: _Batch, _: Tensor) -> tuple[int, ...]:
        return batch.shape

    def is_exact(self, assigner: Any, batch: _Batch, _: Tensor) -> bool:
        """With `min_memory`, 8.0.31 to 8.0.51 round each image on its own."""
        return not 0 < getattr(assigner, "roll_out_thr", 0) < batch.shape[1]

    def is_repeatable(self) -> bool:
        """A fork's IoU may keep a running mean, so only a release's own is run twice."""
        code, known = self.code(), {**self.known, **releases.IOU_FUNCTIONS}
        for depth, owner in enumerate((self.assigner, *type(self.assigner).__mro__[1:])):
            for name, fingerprints in releases.IOU_METHODS.items():
                if method := getattr(owner, name, None):
                    code[f"{name} {depth}"], known[f"{name} {depth}"] = method, fingerprints
        return not fingerprint.survey(code, known, asker="is_repeatable").unknown

    def probes(self) -> Iterator[tuple[Any, ...]]:
        assigner = copy.copy(self.assigner)
        assigner.iou_calculation = _similarity
        assigner.pair_overlaps = lambda at, boxes, predicted, **_: _similarity(
            boxes[at[0], at[1]], predicted[at[0], at[2]]
        )
        assigner.anc_strides = next(probes.scenes(self.probe_device)).strides
        scores, predicted, points, labels, boxes, mask = probes.padded_batch(
            assigner.num_classes, self.probe_device
        )
        if self.is_rotated:
            predicted, boxes = map(probes.rotated, (predicted, boxes))
        yield assigner, _Batch(scores, predicted, points, labels.float(), boxes, mask, {}), scores

    def stock(self, assigner: Any, batch: _Batch, _: Tensor) -> Any:
        with _sized(assigner, *batch.shape[:2]):
            return self.method(assigner, *batch.tensors, **batch.extra)

    def in_pieces(self, stock: Any, scratch: int, assigner: Any, batch: _Batch, like: Any) -> Any:
        return task_aligned.image_by_image(
            lambda *part: stock(assigner, batch.part(*part), like), batch.is_real
        )

    @torch.no_grad()
    def ours(self, assigner: Any, batch: _Batch, _: Tensor) -> Any:
        require_float32(boxes=batch.boxes, predictions=batch.predicted)
        pairs = self._pairs(assigner, batch)
        iou, scores = (
            self._overlaps(assigner, batch, pairs),
            pairs.scores(batch.scores, batch.labels),
        )
        power = Tensor.pow if self.uses_lists else pairs.power
        metric = power(scores, assigner.alpha) * power(iou, assigner.beta)
        require_float32(overlaps=iou, metrics=metric)
        is_odd = (torch.minimum(iou, metric) < 0).any()
        if self.compares_all:
            is_odd |= lists.spoils_other_pairs(batch.boxes, batch.predicted, batch.scores)

        second_k = getattr(assigner, "topk2", assigner.topk)
        rules = task_aligned.Rules(
            assigner.topk,
            scale=lambda metric, best, best_iou: metric * best_iou / (best + assigner.eps),
            second_k=None if second_k == assigner.topk else second_k,
        )
        found = task_aligned.assign(pairs, iou, metric, rules, is_odd, self.scratch)
        labels = found.of_boxes(batch.labels[..., 0].long().clamp(min=0))
        scores = found.scores(labels, assigner.num_classes)
        return labels, found.of_boxes(batch.boxes), scores, found.is_foreground, found.box

    def _pairs(self, assigner: Any, batch: _Batch) -> Pairs:
        arguments = batch.boxes, batch.is_real, batch.points
        if self.compares_all:
            return Pairs.overlapping(*arguments, batch.predicted)
        own, *parents = self.steps["select_candidates_in_gts"] or [None]
        if self.is_rotated:
            found = candidates.rotated(assigner, own, *arguments)
        elif "level_range" in names_in(own):
            found = candidates.upright(assigner, parents[0], *arguments)
            found = candidates.on_suitable_levels(assigner, batch.boxes, *found)
        else:
            found = candidates.upright(assigner, own, *arguments)
        return Pairs(*found, batch.shape)

    def _overlaps(self, assigner: Any, batch: _Batch, pairs: Pairs) -> Any:
        """In one call, as stock does it, unless that does not fit."""
        takes_scores = "update" in names_in(assigner.get_box_metrics)  # it is the segment assigner
        per_box = 5 * batch.shape[2] * takes_scores  # which builds a row of its own for each box
        needs = len(pairs.row) * _IOU_BYTES + batch.shape[0] * batch.shape[1] * per_box

        def overlaps(part: _Batch, *indices: Tensor) -> Any:
            extra = {"scores": part.scores, "labels": part.labels} if takes_scores else {}
            with _sized(assigner, *part.shape[:2]):
                return self._iou(assigner, part, indices, extra)

        if self.fits(needs, batch.boxes):
            try:
                return overlaps(batch, pairs.image, pairs.box, pairs.anchor)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        detail = f"the overlaps of {len(pairs.row):,} pairs were computed in pieces"
        report_repair(self.op, detail, boxes=batch.shape[1])
        found, (images, count, anchors) = [], batch.shape
        step = max(1, self.scratch // (anchors * _IOU_BYTES))
        starts = [(image, start) for image in range(images) for start in range(0, count, step)]
        rows = pairs.row.new_tensor(
            [*(image * count + start for image, start in starts), images * count]
        )
        edges = torch.searchsorted(pairs.row, rows).tolist()
        for (image, start), first, end in zip(starts, edges, edges[1:]):
            if first < end:
                part = batch.part(slice(image, image + 1), slice(start, start + step))
                box, anchor = pairs.box[first:end] - start, pairs.anchor[first:end]
                found.append(overlaps(part, box * 0, box, anchor))
        return torch.cat(found)

    def _iou(self, assigner: Any, batch: _Batch, indices: Any, extra: dict[str, Any]) -> Any:
        if "pair_overlaps" in self.metric_names:
            return assigner.pair_overlaps(
                indices, batch.boxes, batch.predicted, **batch.extra, **extra
            )
        image, box, anchor = indices
        boxes, predicted = batch.boxes[image, box], batch.predicted[image, anchor]
        if "iou_calculation" in self.metric_names:
            return assigner.iou_calculation(boxes, predicted)
        # Before 8.0.235 the IoU has no method of its own, so each pair is given as an image.
        vars(assigner).update(bs=len(boxes), n_max_boxes=1, roll_out=False)
        ones = boxes.new_ones((len(boxes), 1, 1))
        arguments = ones, predicted[:, None], ones * 0, boxes[:, None], ones
        return assigner.get_box_metrics(*arguments[: 5 - self.compares_all])[1].view(-1)

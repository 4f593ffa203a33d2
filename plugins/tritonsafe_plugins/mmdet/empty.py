"""Functions that fail on no rows, in ways that the guard cannot repair."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import with_fallback
from tritonsafe.plugin import report_repair
from tritonsafe_plugins.common.empty import stock_or

Stock = Callable[..., Any]


def _on_one_row(call: Stock, tensors: Sequence[Tensor]) -> Any:
    """Only the function knows its results' shapes, so it is given a row that is then cut off."""
    if any(len(x) for x in tensors):
        return call(*tensors)

    def repair() -> Any:
        shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
        report_repair("reshape", f"no rows in {shapes}; returned results with no rows")
        # Concatenating keeps the results in the graph, so each weight gets its zero gradient.
        padded = [torch.cat([x, x.new_zeros((1, *x.shape[1:]))]) for x in tensors]
        return tuple(result[:0] for result in call(*padded))

    return stock_or(lambda: call(*tensors), repair)


def fast_nms(stock: Stock, boxes: Tensor, scores: Tensor, coeffs: Tensor, *rest: Any) -> Any:
    return _on_one_row(lambda *rows: stock(*rows, *rest), [boxes, scores, coeffs])


def bbox2bucket(stock: Stock, proposals: Tensor, boxes: Tensor, *rest: Any) -> Any:
    return _on_one_row(lambda *rows: stock(*rows, *rest), [proposals, boxes])


def reg_pred(stock: Stock, head: Any, x: Tensor, *layers: Any) -> Any:
    return _on_one_row(lambda rows: stock(head, rows, *layers), [x])


def point_feats(
    stock: Stock, head: Any, levels: Any, rois: Tensor, points: Tensor, *rest: Any
) -> Any:
    """PointRend's `(rois, channels, points)` features, which it joins from a list of none."""

    def repair() -> Tensor:
        report_repair("cat", f"no regions for points {tuple(points.shape)}; returned no features")
        nothing = [level[:0, :, 0, :1] for level in levels[: head.mask_roi_extractor.num_inputs]]
        return torch.cat(nothing, 1).expand(-1, -1, points.shape[1])

    as_called = partial(stock, head, levels, rois, points, *rest)
    return as_called() if len(rois) else stock_or(as_called, repair)


def point_loss(loss: Stock) -> Stock:
    """The mean over no points would be NaN. mmdet's other mask heads make it an attached zero."""

    def loss_or_zero(*args: Any, **options: Any) -> Any:
        result, predicted = loss(*args, **options), args[0] if args else None
        is_empty = isinstance(predicted, Tensor) and predicted.shape[:1] == (0,)
        if not (is_empty and isinstance(result, Tensor) and result.isnan().any()):
            return result
        report_repair("mean", f"no points in {tuple(args[0].shape)}; loss_point is zero")
        return args[0].sum()

    return loss_or_zero


def roi_features(stock: Stock, layer: Any, features: Tensor, rois: Tensor) -> Any:
    """`features` is `(images, channels, height, width)`, and `rois` is `(regions, 5)`."""

    def repair() -> Tensor:
        report_repair("cat", f"no regions of {tuple(features.shape)}; returned no features")
        return features[:0, :, :1, :1].expand(-1, -1, *layer.output_size)

    as_called = partial(stock, layer, features, rois)
    return as_called() if len(rois) else stock_or(as_called, repair)


def carafe(stock: Stock, layer: Any, features: Tensor) -> Any:
    """Upsamples `(regions, channels, height, width)`."""
    return _on_one_row(lambda rows: [stock(layer, rows)], [features])[0]


def _set_missing(head: Any, name: str, value: Any) -> None:
    """For a head that skips its parent's `__init__`, and so lacks what the parent's code reads."""
    if not hasattr(head, name):
        report_repair("attribute", f"{type(head).__name__} has no {name}; took it to be {value!r}")
        setattr(head, name, value)


def roi_detections(
    stock: Stock, roi_head: Any, levels: Any, metas: Any, proposals: Any, /, *rest: Any, **more: Any
) -> Any:
    """With no proposals it asks its head for the type of box. SABL's are always upright."""
    if not any(map(len, proposals)):
        for head in roi_head.bbox_head.modules():
            if hasattr(head, "side_num"):
                _set_missing(head, "predict_box_type", "hbox")
    return stock(roi_head, levels, metas, proposals, *rest, **more)


def dense_detections(stock: Stock, head: Any, /, *rest: Any, **more: Any) -> Any:
    """It asks the class loss whether it has an activation of its own. SSD has no such loss."""
    _set_missing(head, "loss_cls", None)
    return stock(head, *rest, **more)


def _refined_or_none(
    refine: Stock, sampling_results: Any, bbox_results: Any, batch_img_metas: Any
) -> Any:
    """Each image's boxes for the next stage. The parameters have mmdet's names."""
    refined = refine(sampling_results, bbox_results, batch_img_metas)
    if refined is not None:
        return refined
    from mmengine.structures import InstanceData

    report_repair("refine_bboxes", "the batch has no objects or proposals; later stages get none")
    return [InstanceData(bboxes=bbox_results["rois"][:0, 1:]) for _ in batch_img_metas]


def box_refiner(method: Stock) -> Stock:
    """For no regions it returns None, which only Cascade R-CNN expects."""
    return with_fallback(_refined_or_none, method)


def best_overlaps(best: Any) -> Any:
    """Dynamic R-CNN's top IoUs, and their indices. Any other image with no objects has zeros."""
    if len(best[0]):
        return best
    report_repair("topk", "an image has no proposals; took its best IoU to be zero")
    return tuple(x.new_zeros(1) for x in best)

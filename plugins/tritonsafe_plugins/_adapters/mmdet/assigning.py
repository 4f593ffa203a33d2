"""What the substitutes for mmdet's top-k assigners share."""

from __future__ import annotations

import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, Iterator, NamedTuple

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_plugins._families import lists
from tritonsafe_plugins._families.assigner import (
    Assigner,
    class_of,
    parameters_of,
    refuse_float64,
    require_float32,
)
from tritonsafe_plugins._families.scenes import Scene, scenes

#: `BboxOverlaps2D` and its helpers, in mmdet 2.11 to 3.3 and onedl-mmdetection 3.5.
UPRIGHT_IOU = {
    "iou_calculator": "eeb0e984dc b2d95c4514 b801122eba",
    "bbox_overlaps": "67d203c14d 338dc83177",
    "cast_tensor_type": "e47feefe9d",
    "fp16_clamp": "8ea77ada3b",
    "get_box_tensor": "e2b39c315c",
}

#: All that the known code reads of its assigner. A subclass's own counters play no part.
_SETTINGS = (
    *("topk", "candidate_topk", "center_radius", "soft_center_radius"),
    *("iou_weight", "cls_weight", "alpha", "ignore_iof_thr"),
)


class Image(NamedTuple):
    """The arguments of an `assign`, in mmdet 2 or 3."""

    boxes: Any
    labels: Any
    priors: Any
    predicted: Any = None
    scores: Any = None
    ignored: Any = None
    masks: Any = None
    #: Any others, by name.
    options: Any = None

    def part(self, boxes: slice) -> Image:
        labels = None if self.labels is None else self.labels[boxes]
        return self._replace(boxes=self.boxes[boxes], labels=labels)


#: mmdet 2's names for the fields of an `Image`.
_V2_NAMES = {
    "gt_bboxes": "boxes",
    "gt_labels": "labels",
    "gt_bboxes_ignore": "ignored",
    **dict.fromkeys(["priors", "anchors", "bboxes"], "priors"),
    **dict.fromkeys(["decoded_bboxes", "decode_bboxes", "bbox_preds"], "predicted"),
    **dict.fromkeys(["pred_scores", "cls_scores"], "scores"),
}


class Instances(SimpleNamespace):
    """As much of mmengine's `InstanceData` as assigners use."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{name: x for name, x in fields.items() if x is not None})

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))


def _image(arguments: dict[str, Any]) -> Image:
    if "pred_instances" not in arguments:
        fields = {_V2_NAMES[name]: arguments.pop(name) for name in _V2_NAMES if name in arguments}
        return Image(**fields, options=arguments)
    pred, gt = arguments.pop("pred_instances"), arguments.pop("gt_instances")
    ignored = arguments.pop("gt_instances_ignore")
    optional = (pred, "bboxes"), (pred, "scores"), (ignored, "bboxes"), (gt, "masks")
    found = (getattr(owner, name, None) for owner, name in optional)
    return Image._make((gt.bboxes, gt.labels, pred.priors, *found, arguments))


def _arguments(method: Any, image: Image) -> dict[str, Any]:
    """The reverse of `_image`."""
    names = parameters_of(method)
    if "pred_instances" not in names:
        known = {name: getattr(image, _V2_NAMES[name]) for name in names if name in _V2_NAMES}
        return {**known, **image.options}
    return {
        "pred_instances": Instances(
            priors=image.priors, bboxes=image.predicted, scores=image.scores
        ),
        "gt_instances": Instances(bboxes=image.boxes, labels=image.labels, masks=image.masks),
        "gt_instances_ignore": None if image.ignored is None else Instances(bboxes=image.ignored),
        **image.options,
    }


class Assigning(Assigner):
    """The arguments are an `Image`, and a tensor on its device."""

    #: The assigner's methods that `assign` calls.
    helpers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, method: Any, assigner: Any) -> None:
        self.method, self.assigner = method, assigner

    @classmethod
    def assign(cls, stock: Any, assigner: Any, *args: Any, **kwargs: Any) -> Any:
        as_called = partial(stock, assigner, *args, **kwargs)
        image = _image({**dict(zip(parameters_of(stock), args)), **kwargs})
        count_boxes(len(image.boxes))
        if not isinstance(image.priors, Tensor):
            return as_called()
        return cls(stock, assigner)(image, image.priors, as_called=as_called)

    @classmethod
    def example(cls, stock: Any) -> Assigning:
        kind = class_of(stock)
        needs_k = "topk" in inspect.signature(kind).parameters
        return cls(stock, kind(topk=9) if needs_k else kind())

    def code(self) -> dict[str, Any]:
        code = {name: getattr(self.assigner, name) for name in self.helpers}
        if hasattr(self.assigner, "iou_calculator"):
            code["iou_calculator"] = type(self.assigner.iou_calculator).__call__
        return {"assign": self.method, **code}

    def settings(self) -> tuple[Any, ...]:
        values = (getattr(self.assigner, name, None) for name in _SETTINGS)
        return (*values, getattr(self.calculator, "dtype", None))

    @property
    def calculator(self) -> Any:
        """mmdet 2's SimOTA has none of its own."""
        own = getattr(self.assigner, "iou_calculator", None)
        return own or self.method.__globals__["bbox_overlaps"]

    def shape(self, image: Image, _: Tensor) -> tuple[int, ...]:
        return len(image.boxes), len(image.priors)

    def stock(self, image: Image, _: Tensor) -> Any:
        return self.method(self.assigner, **_arguments(self.method, image))

    def comparable(self, result: Any) -> Any:
        metrics = getattr(result, "assign_metrics", None)
        return result.num_gts, result.gt_inds, result.max_overlaps, result.labels, metrics

    def probes(self) -> Iterator[tuple[Image, Tensor]]:
        for scene in scenes(self.probe_device):
            for image in self.probe_images(scene):
                yield image, image.priors

    def probe_images(self, scene: Scene) -> Iterator[Image]:
        priors = torch.cat([scene.points, scene.strides[:, None].expand(-1, 2)], 1)
        yield Image(scene.boxes, scene.labels, priors, scene.predicted, scene.scores, options={})

    def require_plain(self, image: Image) -> None:
        require_float32(boxes=image.boxes)
        if image.boxes.shape[1:] != (4,) or getattr(self.calculator, "dtype", None) == "fp16":
            raise Mismatch("the boxes are not upright, or their overlaps are computed in fp16")
        if image.labels is not None and image.labels.dtype != torch.int64:
            raise Mismatch("the labels are not int64")
        refuse_float64(*image)

    def iou(self, anchors: Tensor, boxes: Tensor, anchor: Tensor, box: Tensor) -> Tensor:
        pairs = anchors.index_select(0, anchor), boxes.index_select(0, box)
        found: Tensor = self.calculator(*pairs, is_aligned=True)
        return found

    def result(self, image: Image, box: Tensor, overlaps: Tensor) -> Any:
        """From each prior's box, or -1."""
        kind = self.method.__globals__["AssignResult"]
        labels = None if image.labels is None else lists.at(image.labels, box, -1)
        return kind(len(image.boxes), box + 1, overlaps, labels=labels)

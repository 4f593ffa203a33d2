"""`instances_to_coco_json`, which encodes the masks that the COCO and LVIS evaluators are given."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from tritonsafe.experimental import occurrences, reimplement
from tritonsafe_plugins.common import checks, encoding, unmoved
from tritonsafe_plugins.common.encoding import Encoded, EncodingCall
from tritonsafe_plugins.common.installed import Function, syntax_tree


@dataclass(eq=False)
class JsonCall(EncodingCall):
    instances: Any
    image_id: Any

    def stock(self) -> Any:
        return self.function(self.instances.to("cpu"), self.image_id)

    def result_with(self, encoded: list[Encoded]) -> Any:
        from detectron2.structures import Instances

        fields = {k: x for k, x in self.instances.get_fields().items() if k != "pred_masks"}
        others = Instances(self.instances.image_size, **fields)
        results = self.function(others.to("cpu"), self.image_id)
        for result, rle in zip(results, encoded[0]):
            result["segmentation"] = {**rle, "counts": rle["counts"].decode()}
        return results

    def probe(self, masks: Tensor) -> JsonCall:
        from detectron2.structures import Boxes, Instances

        numbers = torch.arange(len(masks), device="cpu")
        instances = Instances(
            masks.shape[1:],
            pred_boxes=Boxes(numbers[:, None] * torch.arange(4.0, device="cpu")),
            scores=numbers / 8,
            pred_classes=numbers,
            pred_masks=masks,
        )
        return replace(self, stacks=[masks], instances=instances, image_id=1)

    def comparable(self, result: Any) -> Any:
        return list(map(repr, result))  # so that a score of NaN equals itself


def _read(function: FunctionType, instances: Any, image_id: Any) -> EncodingCall | None:
    fields = getattr(instances, "_fields", None)
    if not isinstance(fields, dict) or "pred_masks" not in fields:
        return None
    if "pred_keypoints" in fields:  # it shifts those in place, so a trial could not run it twice
        return None
    call = JsonCall(function, None, [fields["pred_masks"]], instances, image_id)
    return encoding.if_covered(call)


def _read_on_host(function: FunctionType, instances: Any, image_id: Any) -> EncodingCall | None:
    """Stock refuses instances that are still on a GPU."""
    call = _read(function, instances, image_id)
    return call if call and call.stacks[0].device.type == "cpu" else None


_OUTPUT = 'output["instances"]'


def _only_encodes_its_instances(process: Function) -> str | None:
    if reason := checks.contains('instances_to_coco_json(instances, input["image_id"])')(process):
        return reason
    tree = syntax_tree(process)
    moving = ast.dump(ast.parse(f"instances = {_OUTPUT}.to(self._cpu_device)").body[0])
    is_moved = any(ast.dump(x) == moving for x in ast.walk(tree) if isinstance(x, ast.Assign))
    if not is_moved or any(len(occurrences(tree, x)) > 1 for x in (_OUTPUT, "instances")):
        return "it does more with its instances than move and encode them"
    return None


_RECOGNIZER = encoding.recognizer(__name__)

PATCHES = [
    reimplement(
        "detectron2.evaluation.coco_evaluation:instances_to_coco_json",
        reason=encoding.REASON,
        read=_read_on_host,
        implementations=[encoding.encode],
        recognizer=_RECOGNIZER,
        examples=lambda function: [JsonCall.example(function)],
    ),
    *(
        unmoved.patch(
            f"detectron2.evaluation.{evaluator}.process",
            value=_OUTPUT,
            encoder="instances_to_coco_json",
            read=_read,
            recognizer=_RECOGNIZER,
            check=_only_encodes_its_instances,
        )
        for evaluator in ("coco_evaluation:COCOEvaluator", "lvis_evaluation:LVISEvaluator")
    ),
]

"""Every detector that torchvision can build, with random weights."""

import inspect
from functools import partial

import torch
from torchvision.models import detection

from plugins.common.scenarios import no_objects
from plugins.common.scenarios.no_objects import BOXES, SIDE


def build(name):
    has_weights = "weights_backbone" in inspect.signature(getattr(detection, name)).parameters
    options = {"weights_backbone": None} if has_weights else {"pretrained_backbone": False}
    options["num_classes"] = 2
    if not name.startswith("ssd"):
        options.update(min_size=SIDE, max_size=SIDE)
    if "rcnn" in name:
        options.update(box_batch_size_per_image=8, rpn_post_nms_top_n_test=4)
    torch.manual_seed(0)
    return getattr(detection, name)(**options)


def _target(count):
    boxes = BOXES[:count]
    points = torch.cat([boxes[:, :2] + 20, torch.ones(count, 1)], 1)
    return {
        "boxes": boxes,
        "labels": torch.ones(count, dtype=torch.int64),
        "masks": no_objects.masks_of(boxes).byte(),
        "keypoints": points[:, None].repeat(1, 17, 1),
    }


def losses(model, counts):
    return model(list(torch.rand(2, 3, SIDE, SIDE)), [_target(count) for count in counts])


def detections(model, parts, threshold):
    for part in parts:
        part.score_thresh = threshold
    with torch.no_grad():
        found = model.eval()(list(torch.rand(2, 3, SIDE, SIDE)))
    return [{name: len(x) for name, x in image.items()} for image in found]


def run(name):
    model = build(name)
    found = no_objects.steps(model, partial(losses, model))
    head = getattr(model, "roi_heads", model)
    found["detections"] = no_objects.outcome(detections, model, [head], 0.0)
    found["no detections"] = no_objects.outcome(detections, model, [head], 2.0)
    if hasattr(model, "rpn"):
        found["no proposals"] = no_objects.outcome(detections, model, [model.rpn], 2.0)
        found["nothing proposed"] = no_objects.outcome(
            no_objects.step, model, partial(losses, model), (0, 0)
        )
    return found


_BUILDERS = [x for x in vars(detection) if x.islower() and callable(getattr(detection, x))]
globals().update({f"case_{name}": partial(run, name) for name in _BUILDERS})

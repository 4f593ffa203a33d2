"""The measured peak memory of each family's assigner, called as the bench calls it."""

import math
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch

import tritonsafe
from support import crowds, memory
from tritonsafe_bench.cases import assigners, frameworks
from tritonsafe_bench.cases.scenes import Images

CPU = torch.device("cpu")
FIVE_LEVELS = (8, 16, 32, 64, 128)


class Batch(NamedTuple):
    counts: tuple
    size: int
    classes: int
    #: The least and the most that a box's sides are, as shares of the image's.
    sides: tuple
    #: The share of the image's width and height that holds the boxes.
    spread: float = 1.0

    def boxes(self, number):
        generator = torch.Generator().manual_seed(100 + number)
        place, side = torch.rand(2, self.counts[number], 2, generator=generator)
        side = self.sides[0] * (self.sides[1] / self.sides[0]) ** side
        low = place * (1 - side) * self.spread
        return torch.cat([low, low + side], 1)

    def images(self, strides=(8, 16, 32)):
        """The bench's untrained predictions, with these boxes."""
        batch = self

        class Own(Images):
            def scene(self, device, number=0):
                scene = super().scene(device, number)
                return scene._replace(boxes=batch.boxes(number) * batch.size)

        return Own(self.counts, self.size, self.classes, is_trained=False, strides=strides)


#: A call that takes one image takes the first, which is the costliest.
BATCHES = {
    "many": Batch((900, 100), 416, 3, (0.03, 0.3)),
    "large": Batch((30, 12, 0, 25), 800, 20, (0.2, 0.7)),
    "tiny": Batch((1000,), 640, 80, (0.003, 0.01)),
    "corner": Batch((100,), 640, 1, (0.02, 0.1), spread=0.5),
    "two": Batch((2,), 320, 80, (0.1, 0.5)),
}


def _top_k(make, *strides):
    return lambda batch: make(batch.images(*strides), CPU)


def _mmdet(name, *strides):
    return _top_k(partial(assigners._mmdet, name), *strides)


def _rotated(batch):
    """Rectangles at any angle, each of which has one of the batch's boxes as its bounding box."""
    from ultralytics.utils.tal import RotatedTaskAlignedAssigner

    scores, predicted, points, labels, boxes, mask = batch.images().padded(CPU)
    centre, sides = crowds.centred(boxes).split(2, -1)
    (width, height), ratio = sides.unbind(-1), sides.amin(-1) / sides.amax(-1).clamp(min=1e-9)
    angle = torch.rand(ratio.shape, generator=torch.Generator().manual_seed(0)) * ratio.atan()
    cos, sin, scale = angle.cos(), angle.sin(), (2 * angle).cos()
    own = (width * cos - height * sin) / scale, (height * cos - width * sin) / scale, angle
    boxes = torch.cat([centre, torch.stack(own, -1)], -1)
    predicted = torch.nn.functional.pad(crowds.centred(predicted), (0, 1))
    assigner = RotatedTaskAlignedAssigner(10, batch.classes, alpha=0.5)
    return partial(assigner, scores, predicted, points, labels, boxes, mask)


def _anchors(size, strides, sides):
    """Three shapes for each of `sides`, which are in strides."""
    shapes = torch.tensor([[side * x, side / x] for x in (0.5**0.5, 1, 2**0.5) for side in sides])
    levels = []
    for stride in strides:
        axis = torch.arange(math.ceil(size / stride)) * float(stride)
        points, half = torch.cartesian_prod(axis, axis).flip(1)[:, None], shapes * stride / 2
        levels.append(torch.cat([points - half, points + half], 2).view(-1, 4))
    return torch.cat(levels)


def _rpn(assign):
    return lambda x: assign(x.boxes(0) * x.size, _anchors(x.size, (4, 8, 16, 32, 64), [8]))


def _retinanet(assign):
    sides = [4 * 2 ** (third / 3) for third in range(3)]
    return lambda x: assign(x.boxes(0) * x.size, _anchors(x.size, FIVE_LEVELS, sides))


def _torchvision_retinanet(boxes, anchors):
    from torchvision.models.detection import RetinaNet, _utils

    head = SimpleNamespace(compute_loss=lambda *arguments: arguments[-1])
    model = SimpleNamespace(head=head, proposal_matcher=_utils.Matcher(0.5, 0.4, True))
    return partial(RetinaNet.compute_loss, model, [{"boxes": boxes}], {}, [anchors])


def _detectron2_retinanet(boxes, anchors):
    from detectron2.modeling import RetinaNet, matcher
    from detectron2.structures import Boxes, Instances

    model = SimpleNamespace(anchor_matcher=matcher.Matcher([0.4, 0.5], [0, -1, 1], True))
    model.num_classes, labels = 1, torch.zeros(len(boxes), dtype=torch.int64)
    image = Instances((1, 1), gt_boxes=Boxes(boxes), gt_classes=labels)
    return partial(RetinaNet.label_anchors, model, [Boxes(anchors)], [image])


#: For each framework and model: from a batch, the call.
CALLS = {
    "ultralytics": {"detect": _top_k(assigners._ultralytics), "rotated": _rotated},
    "super_gradients": {"yolo_nas": _top_k(assigners.yolo_nas)},
    "yolox": {"yolox": _top_k(assigners._yolox)},
    "mmdet": {
        "rtmdet": _mmdet("DynamicSoftLabelAssigner"),
        "sim_ota": _mmdet("SimOTAAssigner"),
        "atss": _mmdet("ATSSAssigner", FIVE_LEVELS),
        "tood": _mmdet("TaskAlignedAssigner", FIVE_LEVELS),
        "fcos": _top_k(assigners._mmdet_fcos, FIVE_LEVELS),
        "rpn": _rpn(frameworks._mmdet),
        "retinanet": _retinanet(frameworks._mmdet),
    },
    "torchvision": {
        "fcos": _top_k(assigners.torchvision_fcos, FIVE_LEVELS),
        "rpn": _rpn(frameworks._torchvision),
        "retinanet": _retinanet(_torchvision_retinanet),
    },
    "detectron2": {
        "rpn": _rpn(frameworks._detectron2),
        "retinanet": _retinanet(_detectron2_retinanet),
    },
}


def _calls_of_ours():
    return sum(x["calls"] for ways in tritonsafe.status()["ops"].values() for x in ways)


def measured(call):
    """The peak, and whether any of tritonsafe's ops ran."""
    before = _calls_of_ours()
    with memory.peak() as used:
        call()
    return used.bytes, _calls_of_ours() > before


def crowded(model):
    """With "many", stock's matching would take over 1 GB. "tiny" gives ultralytics ties."""
    first = "corner" if model in ("rpn", "retinanet") else "many"
    return [first, "large", *["tiny"] * (model == "detect")]


def peaks(framework):
    """For each model and batch, stock's and ours."""
    calls = {
        (model, name): make(BATCHES[name])
        for model, make in CALLS[framework].items()
        for name in (*crowded(model), "two")
    }
    for call in calls.values():
        call()  # a first call loads libraries and runs the probes
    ours = {key: measured(call) for key, call in calls.items()}
    tritonsafe.deactivate()
    return {key: (measured(call), ours[key]) for key, call in calls.items()}


def case_hole():
    """The peak of 30 MB and then 50 MB, with 40 MB free in the middle of the heap."""
    libc = memory.c_library()
    blocks = sorted(libc.malloc(50_000) for _ in range(2000))
    for block in blocks[-801:-1]:
        libc.free(block)
    with memory.peak() as used:
        for size in (30_000_000, 50_000_000):
            torch.ones(size, dtype=torch.uint8)
    return used.bytes


globals().update({f"case_{framework}": partial(peaks, framework) for framework in CALLS})

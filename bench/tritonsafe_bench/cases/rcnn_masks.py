"""torchvision's steps on masks, patched and stock."""

from __future__ import annotations

import importlib.util
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases import inputs
from tritonsafe_bench.cases.frameworks import missing
from tritonsafe_bench.contest import OURS, Case, Contender, Contest

#: Mask R-CNN's defaults: the positive proposals of an image, and the side of a predicted mask.
_POSITIVES, _PREDICTED = 128, 28

#: A trial is over after this many calls.
_TRIAL_CALLS = 4


class Objects(NamedTuple):
    """Ellipses in a square image. Noise has half of all its pixels set, and boxes to match."""

    kind: str
    masks: int
    side: int
    #: The least and the most that an object is across, in pixels.
    sizes: tuple[int, int]

    def boxes(self) -> Tensor:
        place, size = torch.rand(2, self.masks, 2, generator=inputs.generator())
        size = self.sizes[0] + size * (self.sizes[1] - self.sizes[0])
        low = place * (self.side - size)
        return torch.cat([low, low + size], 1)

    def drawn(self) -> Tensor:
        """`(masks, side, side)` bytes."""
        masks = torch.empty(self.masks, self.side, self.side, dtype=torch.uint8)
        if self.kind == "noisy":
            return masks.random_(2, generator=inputs.generator())
        steps = torch.arange(self.side)[:, None]
        for mask, (low, high) in zip(masks, self.boxes().view(-1, 2, 2)):
            x, y = ((2 * steps - low - high) / (high - low)).square().unbind(1)
            mask.copy_(y[:, None] + x < 1)
        return masks


_INPUTS = [
    Objects("small", 200, 1024, (12, 40)),
    Objects("large", 7, 640, (100, 600)),
    Objects("noisy", 50, 1024, (1024, 1024)),
]


def _transform(objects: Objects, device: torch.device) -> Callable[[], Any]:
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    transform = GeneralizedRCNNTransform(800, 1333, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    image = torch.rand(3, objects.side, objects.side, generator=inputs.generator()).to(device)
    target = {"boxes": objects.boxes().to(device), "masks": objects.drawn().to(device)}

    def run() -> Any:
        images, targets = transform([image], [target])
        return images.tensors, targets[0]["masks"]

    return run


def _projecting(objects: Objects, device: torch.device) -> Callable[[], Any]:
    from torchvision.models.detection.roi_heads import project_masks_on_boxes

    matched = torch.randint(objects.masks, (_POSITIVES,), generator=inputs.generator())
    boxes = objects.boxes()[matched] + torch.randn(_POSITIVES, 4, generator=inputs.generator())
    arguments = (x.to(device) for x in (objects.drawn(), boxes, matched))
    return partial(project_masks_on_boxes, *arguments, _PREDICTED)


def _pasting(objects: Objects, device: torch.device) -> Callable[[], Any]:
    from torchvision.models.detection.roi_heads import paste_masks_in_image

    masks = torch.rand(objects.masks, 1, _PREDICTED, _PREDICTED, generator=inputs.generator())
    size = objects.side, objects.side
    return partial(paste_masks_in_image, masks.to(device), objects.boxes().to(device), size)


def _bounding(objects: Objects, _: torch.device) -> Callable[[], Any]:
    """Data sets call it, so it is on the host."""
    from torchvision.ops import masks_to_boxes

    return partial(masks_to_boxes, objects.drawn())


_STEPS = {
    "GeneralizedRCNNTransform": _transform,
    "project_masks_on_boxes": _projecting,
    "paste_masks_in_image": _pasting,
    "masks_to_boxes": _bounding,
}


def _contest(step: str, objects: Objects, device: torch.device) -> Contest:
    run = _STEPS[step](objects, device)

    def patch() -> None:
        tritonsafe.activate()
        for _ in range(_TRIAL_CALLS):
            run()

    needs_bytes = 12 * objects.masks * objects.side**2
    stock = Contender("stock", run, prepare=tritonsafe.deactivate, needs_bytes=needs_bytes)
    return Contest([Contender(OURS, run, prepare=patch), stock])


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if importlib.util.find_spec("torchvision") is None:
        yield Case("rcnn_masks", "torchvision", partial(missing, "torchvision"))
        return
    for step in _STEPS:
        for objects in _INPUTS:
            yield Case(
                "rcnn_masks",
                f"{step}, {objects.masks} {objects.kind} masks at {objects.side} px",
                partial(_contest, step, objects, device),
                needs_bytes=objects.masks * objects.side**2,
            )

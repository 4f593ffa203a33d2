"""`calculate_segmentation_loss`, which has the segment loss of a whole batch from 8.0.196."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any, Iterable, Iterator, TypeVar

import torch
from torch import Tensor

from tritonsafe.experimental import (
    Recognizer,
    Runner,
    Traits,
    fits,
    random_state,
    risky_lengths,
    split_rows,
    stock_on_piece,
)
from tritonsafe_plugins.common import memory
from tritonsafe_plugins.common.installed import call_with
from tritonsafe_plugins.common.mask_loss import loss
from tritonsafe_plugins.common.mask_loss.loss import MaskLossCall, scattered
from tritonsafe_plugins.common.mask_loss.pieces import Piece
from tritonsafe_plugins.ultralytics.cropping import cropping_in, probe_boxes
from tritonsafe_plugins.ultralytics.neighbourhoods import Neighbourhood, everything, neighbourhoods

B = TypeVar("B", bound="BatchCall")


@dataclass(eq=False)
class BatchCall(MaskLossCall):
    """Its `features` and `weights` have the images first."""

    #: `(images, anchors)` each: whether the anchor has an object, and which of its image's.
    is_positive: Tensor
    objects: Tensor
    #: `(images, anchors, 4)`, in the pixels of `size`, which is `(2,)`.
    boxes: Tensor
    size: Tensor
    #: `(images, height, width)` numbers if it `has_maps`, and else `(objects, height, width)`.
    masks: Tensor
    has_maps: bool
    #: `(objects, 1)`: each one's image.
    images: Tensor
    #: The argument that says `has_maps` before 8.4.
    overlap: bool | None
    options: dict[str, Any]

    crops_in_place: bool = False
    #: Whether a piece is given only a window of the features.
    has_windows: bool = False
    is_probe: bool = False

    def stock(self) -> Any:
        truth = self.is_positive, self.masks, self.objects, self.boxes, self.images
        rest = self.features, self.weights, self.size, self.overlap
        return call_with(self.function, self.owner, *truth, *rest, **self.options)

    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        kept, working = memory.YOLO_MASK_LOSS if self.crops_in_place else (9, 12)
        return (kept, working) if has_gradients else (0, kept + working)

    def pieces(self, most: int) -> Iterator[Piece]:
        counts, least = self.counts, cropping_in(self.function).fewest_masks
        shape, avoid = self.features.shape[-2:], risky_lengths(self.features, self.boxes)
        if any(counts[len(self.masks) :]) and _stops_at_last_mask(self):
            counts = counts[: len(self.masks)]
        for image, count in enumerate(counts):
            if not count:
                continue
            one, anchors = slice(image, image + 1), self.is_positive[image].nonzero()[:, 0]
            whole = everything(torch.arange(count, device=anchors.device), shape)
            groups: Iterable[Neighbourhood] = [whole]
            if self.has_windows:
                groups = neighbourhoods(_on_features(self.boxes[image, anchors], self), shape)
            for group in groups:
                own = anchors[group.members]
                longest = most * whole.pixels // group.pixels
                if 1 < len(own) < count and len(own) in avoid:  # the probes have groups of one
                    longest = min(longest, len(own) - 1)
                for rows in split_rows(len(own), longest, least, avoid):
                    near = group._replace(members=own[rows])
                    yield Piece((one, one), partial(self._share, image, near))

    def _share(self, image: int, near: Neighbourhood, features: Tensor, weights: Tensor) -> Tensor:
        """The loss is a mean, here over a batch of one image that has only these anchors."""
        anchors, window = near.members, (..., near.rows, near.columns)
        count, objects = len(anchors), self.objects[image, anchors]
        masks, boxes, size = self.masks, self.boxes[image, anchors][None], self.size
        if self.has_windows:
            masks, features = masks[window], features[window]
            boxes, size = _within(near, boxes, self)
        if self.has_maps:
            masks = masks[image][None]
        else:
            own = (self.images.view(-1) == image).nonzero()[:, 0]
            masks = masks[own[objects.to(own.device)]]
            objects = torch.arange(count, device=objects.device)
        piece = replace(
            self,
            features=features,
            weights=weights[:, anchors],
            counts=[count],
            is_positive=self.is_positive.new_ones((1, count)),
            objects=objects[None],
            boxes=boxes,
            size=size,
            masks=masks,
            images=self.images.new_zeros((count, 1)),
        )
        return stock_on_piece(piece) * (count / sum(self.counts))


def read(
    function: FunctionType,
    owner: Any,
    is_positive: Tensor,
    masks: Tensor,
    objects: Tensor,
    boxes: Tensor,
    images: Tensor,
    features: Tensor,
    weights: Tensor,
    size: Tensor,
    overlap: bool | None = None,
    **options: Any,
) -> BatchCall:
    call = BatchCall(
        function,
        owner,
        features=features,
        weights=weights,
        counts=is_positive.sum(1).tolist(),
        is_positive=is_positive,
        objects=objects,
        boxes=boxes,
        size=size,
        masks=masks,
        has_maps=owner.overlap if overlap is None else overlap,
        images=images,
        overlap=overlap,
        options=options,
    )
    peak = call.peak_bytes()
    if peak >= call.min_bytes and not fits(peak, features.device):  # it may need less than that
        call.crops_in_place = cropping_in(function).is_in_place
    return call


def loss_in_pieces(call: BatchCall) -> Tensor:
    """On a CPU, windows are far less work. On a GPU they would be more launches."""
    may_have_windows = call.features.device.type == "cpu" and not call.is_probe
    if may_have_windows and cropping_in(call.function).fewest_masks == 1:
        in_windows = replace(call, has_windows=True)
        if Runner(rescue=loss_in_pieces, recognizer=RECOGNIZER).probe_rescue(in_windows) is None:
            call = in_windows
    return loss.loss_in_pieces(call)


def probe(call: B) -> B:
    """Three images, with many positives, none and a few. The first and last have 4 objects."""
    counts, order = [120, 0, 7], scattered(3, 150, seed=0).argsort(1)
    if call.has_maps:
        masks = (scattered(3, 10, 12, seed=1).abs() * 5).floor()
    else:
        masks = scattered(8, 10, 12, seed=1).gt(0).float()
    return replace(
        call,
        owner=copy.copy(call.owner),
        features=scattered(3, 32, 10, 12, seed=2).requires_grad_(),
        weights=scattered(3, 150, 32, seed=3).requires_grad_(),
        counts=counts,
        is_positive=order < order.new_tensor(counts)[:, None],
        objects=order % 4,
        boxes=probe_boxes(450).view(3, 150, 4) * 4,
        size=order.new_tensor([40, 48]).float(),
        masks=masks,
        images=(order.new_tensor(range(8))[:, None] // 4 * 2).float(),
        overlap=call.has_maps,
        options={},
        is_probe=True,
    )


def spread_out(small: B) -> B:
    """The same boxes as that probe's, over features that are larger than a window."""
    return replace(
        small,
        features=small.features.detach().repeat(1, 1, 4, 4).requires_grad_(),
        masks=small.masks.repeat(1, 4, 4),
        boxes=small.boxes + (scattered(3, 150, 2, seed=5).abs() * 160).repeat(1, 1, 2),
        size=small.size * 4,
    )


def _probes(call: BatchCall, _: Traits, __: torch.device) -> Iterator[BatchCall]:
    small = probe(call)
    yield small
    if call.has_windows:
        yield spread_out(small)


RECOGNIZER = Recognizer(probes=_probes, tolerance=loss.TOLERANCE)


def _stops_at_last_mask(call: BatchCall) -> bool:
    """Before 8.4.96 it leaves out each image whose number is not that of a mask."""
    small = probe(call)
    small.is_positive[0] = False
    last = replace(
        small, masks=small.masks[:1], objects=small.objects * 0, images=small.images[-1:]
    )
    with random_state.undone(), torch.no_grad():
        return not last.stock()


def _on_features(boxes: Tensor, call: BatchCall) -> Tensor:
    """`(..., 4)` boxes, scaled with stock's rounding, which decides the pixels at an edge."""
    height, width = call.features.shape[-2:]
    return boxes / call.size[[1, 0, 1, 0]] * boxes.new_tensor([width, height] * 2)


def _within(window: Neighbourhood, boxes: Tensor, call: BatchCall) -> tuple[Tensor, Tensor]:
    """The boxes and the image's size, as if the window were the image, for the same loss.

    `boxes` is `(1, positives, 4)`.
    """
    boxes, size, scaled = boxes.clone(), call.size.float().clone(), _on_features(boxes, call)
    for axis, span in enumerate((window.columns, window.rows)):
        if span.stop - span.start < call.features.shape[-1 - axis]:
            boxes[..., axis::2] = scaled[..., axis::2] - span.start
            size[1 - axis] = span.stop - span.start
    return boxes, size

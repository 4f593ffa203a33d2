"""The segment loss. From 8.0.196 one method has the whole batch; before, one has each image."""

from __future__ import annotations

import copy
import traceback
from contextvars import ContextVar
from functools import partial
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor

from tritonsafe._dispatch import memory as headroom
from tritonsafe._dispatch import random_state
from tritonsafe._patches.pieces.chunking import risky_lengths, runs
from tritonsafe._patches.rescue import has_room
from tritonsafe._patches.runner.probing import probe
from tritonsafe_kernels.errors import ignoring, is_out_of_memory
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.mask_loss import memory
from tritonsafe_plugins.common.mask_loss.loss import MaskLoss, scattered
from tritonsafe_plugins.common.mask_loss.pieces import Piece
from tritonsafe_plugins.ultralytics.neighbourhoods import Neighbourhood, everything, neighbourhoods

Function = Callable[..., Any]

#: Within `retry`: the errors for lack of memory so far, of which there is at most one.
_errors: ContextVar[list[Exception] | None] = ContextVar("errors", default=None)


def retry(stock: Function, loss: Any, *args: Any) -> Any:
    """If one image does not fit, all go in pieces, because those before it have filled memory."""
    errors: list[Exception] = []
    token = _errors.set(errors)
    try:
        try:
            return stock(loss, *args)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            errors.append(copy.copy(error))
        return stock(loss, *args)
    finally:
        _errors.reset(token)


def cropping(method: Function) -> tuple[bool, int]:
    """Whether `crop_mask` works in place, as from 8.4.83, and the fewest masks for a piece.

    From 8.3.215 to 8.4.82 it rounds the boxes when there are under 50.
    """
    with ignoring(Exception), random_state.undone(), torch.no_grad():
        crop_mask = method.__globals__["crop_mask"]
        masks, boxes = torch.ones(51, 10, 12, device="cpu"), _boxes(1).floor().expand(50, 4) + 0.3
        few, many = crop_mask(masks[:1], boxes[:1]), crop_mask(masks[1:], boxes)
        return many.data_ptr() == masks[1:].data_ptr(), 1 if few[0].equal(many[0]) else 50
    return False, 1


def fewest_masks(function: Function) -> int:
    return cropping(function)[1]


class BatchMaskLoss(MaskLoss):
    """`is_positive`, `objects` and `boxes` are for each image and anchor.

    `masks` has a map of objects for each image, or else a mask for each object. `images` has each
    object's image.
    """

    crops_in_place, has_maps = False, True
    #: Whether a piece is given only a window of the features. None until the probes have said.
    has_windows: bool | None = None

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        # `overlap` is an argument before 8.4.
        self.has_maps = self.owner.overlap if given.overlap is None else given.overlap
        given.counts = given.is_positive.sum(1).tolist()
        most = self.stock_bytes(given.features, given.weights, given)
        if most >= self.least_bytes and not headroom.has_room(most, given.features.device):
            self.crops_in_place, _ = cropping(self.method)
        return super().run(given, as_called)

    def fits(self, size: float, like: Tensor) -> bool:
        """Under `ulimit -v`, stock would work for seconds before it found that it did not."""
        is_hopeless = like.device.type == "cpu" and not has_room(size, like.device)
        return not is_hopeless and super().fits(size, like)

    def in_pieces(self, stock: Function, scratch: int, *args: Any) -> Tensor:
        """On a CPU, windows are far less work. On a GPU they would be more launches."""
        if self.has_windows is None and args[2].owner is self.owner:
            trying = copy.copy(self)
            trying.has_windows = args[0].device.type == "cpu" and cropping(self.method)[1] == 1
            self.has_windows = trying.has_windows and not probe(trying, "in_pieces")
        return super().in_pieces(stock, scratch, *args)

    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        kept, working = memory.YOLO_LOSS if self.crops_in_place else (9, 12)
        return (kept, working) if has_gradients else (0, kept + working)

    def pieces(self, stock: Function, most: int, given: Given) -> Iterator[Piece]:
        def share(image: int, near: Neighbourhood, features: Tensor, weights: Tensor) -> Any:
            """The loss is a mean, here over a batch of one image that has only these anchors."""
            anchors, window = near.members, (..., near.rows, near.columns)
            count, objects = len(anchors), given.objects[image, anchors]
            masks = given.masks[window] if self.has_windows else given.masks
            if self.has_maps:
                masks = masks[image][None]
            else:
                own = (given.images.view(-1) == image).nonzero()[:, 0]
                masks = masks[own[objects.to(own.device)]]
                objects = torch.arange(count, device=objects.device)
            part = given.but(
                counts=[count],
                is_positive=given.is_positive.new_ones((1, count)),
                masks=masks,
                objects=objects[None],
                boxes=given.boxes[image, anchors][None],
                images=given.images.new_zeros((count, 1)),
            )
            if self.has_windows:
                part.boxes, part.size = _within(near, part.boxes, given)
                features = features[window]
            return stock(features, weights[:, anchors], part) * (count / sum(given.counts))

        counts, (_, least) = given.counts, cropping(self.method)
        shape, avoid = given.features.shape[-2:], risky_lengths(given.features, given.boxes)
        if any(counts[len(given.masks) :]) and self._stops_at_last_mask():
            counts = counts[: len(given.masks)]
        for image, count in enumerate(counts):
            rows, anchors = slice(image, image + 1), given.is_positive[image].nonzero()[:, 0]
            whole = everything(torch.arange(count, device=anchors.device), shape)
            groups: Iterable[Neighbourhood] = [whole] * bool(count)
            if self.has_windows and count:
                groups = neighbourhoods(_on_features(given.boxes[image, anchors], given), shape)
            for group in groups:
                own = anchors[group.members]
                longest = most * whole.pixels // group.pixels
                if 1 < len(own) < count and len(own) in avoid:  # the probes have groups of one
                    longest = min(longest, len(own) - 1)
                for run in runs(len(own), longest, least, avoid):
                    yield Piece(
                        (rows, rows), partial(share, image, group._replace(members=own[run]))
                    )

    def _stops_at_last_mask(self) -> bool:
        """Before 8.4.96 it leaves out each image whose number is not that of a mask."""
        *inputs, given = next(self.probes())
        given.is_positive[0] = False
        last = given.but(masks=given.masks[:1], objects=given.objects * 0, images=given.images[-1:])
        with random_state.undone(), torch.no_grad():
            return not self.stock(*inputs, last)

    def probes(self) -> Iterator[tuple[Any, ...]]:
        """Three images, with many positives, none and a few. The first and last have 4 objects."""
        counts, order = [120, 0, 7], scattered(3, 150, seed=0).argsort(1)
        maps = (scattered(3, 10, 12, seed=1).abs() * 5).floor()
        given = Given(
            owner=copy.copy(self.owner),
            counts=counts,
            is_positive=order < order.new_tensor(counts)[:, None],
            masks=maps if self.has_maps else scattered(8, 10, 12, seed=1).gt(0).float(),
            objects=order % 4,
            boxes=_boxes(450).view(3, 150, 4) * 4,
            images=(order.new_tensor(range(8))[:, None] // 4 * 2).float(),
            size=order.new_tensor([40, 48]).float(),
            overlap=self.has_maps,
        )
        features, weights = scattered(3, 32, 10, 12, seed=2), scattered(3, 150, 32, seed=3)
        given.features = features
        yield features.requires_grad_(), weights.requires_grad_(), given
        if self.has_windows:  # the same boxes, spread over features that are larger than a window
            masks, features = given.masks.repeat(1, 4, 4), features.detach().repeat(1, 1, 4, 4)
            boxes = given.boxes + (scattered(3, 150, 2, seed=5).abs() * 160).repeat(1, 1, 2)
            given = given.but(masks=masks, features=features, boxes=boxes, size=given.size * 4)
            yield features.requires_grad_(), weights, given


def _on_features(boxes: Tensor, given: Given) -> Any:
    """With stock's rounding, which decides the pixels at a box's edge."""
    height, width = given.features.shape[-2:]
    return boxes / given.size[[1, 0, 1, 0]] * boxes.new_tensor([width, height] * 2)


def _within(window: Neighbourhood, boxes: Tensor, given: Given) -> tuple[Tensor, Tensor]:
    """The boxes and the image's size, as if the window were the image, for the same loss."""
    boxes, size, scaled = boxes.clone(), given.size.float().clone(), _on_features(boxes, given)
    for axis, span in enumerate((window.columns, window.rows)):
        if span.stop - span.start < given.features.shape[-1 - axis]:
            boxes[..., axis::2] = scaled[..., axis::2] - span.start
            size[1 - axis] = span.stop - span.start
    return boxes, size


class ImageMaskLoss(MaskLoss):
    """`masks`, `boxes` and `areas` have a row for each positive."""

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        given.counts = [len(given.masks)]
        if errors := _errors.get():
            return self.rescue(errors[0], given.features, given.weights, given)
        return super().run(given, as_called)

    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        return 0, 17  # besides the masks, which the caller has made

    def in_pieces(self, stock: Function, scratch: int, *args: Any) -> Tensor:
        is_probe = args[2].owner is not self.owner
        if _errors.get() == [] and not is_probe:  # `retry` starts again from the first image
            raise RuntimeError(f"tritonsafe: {self.describe(*args)} ran out of memory")
        return super().in_pieces(stock, scratch, *args)

    def pieces(self, stock: Function, most: int, given: Given) -> Iterator[Piece]:
        def share(run: slice, features: Tensor, weights: Tensor) -> Any:
            own = {name: getattr(given, name)[run] for name in ("masks", "boxes", "areas")}
            part = given.but(counts=[len(weights)], **own)
            return stock(features, weights, part) * (len(weights) / len(given.masks))

        for run in runs(len(given.masks), most, avoid=risky_lengths(given.features, given.boxes)):
            yield Piece((slice(None), run), partial(share, run))

    def probes(self) -> Iterator[tuple[Any, ...]]:
        masks, boxes = scattered(121, 10, 12, seed=1).gt(0).float(), _boxes(121)
        areas, channels = (boxes[:, 2:] - boxes[:, :2]).prod(1) / 120, self.owner.nm
        features, weights = scattered(channels, 10, 12, seed=2), scattered(121, channels, seed=3)
        given = Given(owner=copy.copy(self.owner), counts=[121], masks=masks, boxes=boxes)
        yield features.requires_grad_(), weights.requires_grad_(), given.but(areas=areas)


def _boxes(count: int) -> Tensor:
    """On 10 x 12 prototypes, with corners between pixels."""
    corners = scattered(count, 4, seed=4) * 2
    return corners + corners.new_tensor([2, 2, 9, 8])

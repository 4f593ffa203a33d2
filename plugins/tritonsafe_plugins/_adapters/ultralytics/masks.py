"""The segment loss. From 8.0.196 one method has the whole batch; before, one has each image."""

from __future__ import annotations

import copy
import dis
import functools
import traceback
from contextvars import ContextVar
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor

from tritonsafe_kernels.errors import is_out_of_memory
from tritonsafe_plugins._families.assigner import names_in
from tritonsafe_plugins._families.mask_loss.loss import MaskLoss, scattered
from tritonsafe_plugins._families.mask_loss.pieces import Piece, runs

Function = Callable[..., Any]

#: Within `retry`: the errors for lack of memory so far, of which there is at most one.
_errors: ContextVar[list[Exception] | None] = ContextVar("errors", default=None)


def of_batch(
    stock: Function,
    loss: Any,
    is_positive: Tensor,
    masks: Tensor,
    objects: Tensor,
    boxes: Tensor,
    images: Tensor,
    prototypes: Tensor,
    weights: Tensor,
    size: Tensor,
    *overlap: bool,
) -> Any:
    counts = is_positive.sum(1).tolist()
    targets = _Batch(loss, counts, is_positive, masks, objects, boxes, images, size, overlap)
    return _OfBatch(stock, targets).run(prototypes, weights, targets)


def of_image(
    stock: Function,
    loss: Any,
    masks: Tensor,
    weights: Tensor,
    prototypes: Tensor,
    boxes: Tensor,
    areas: Tensor,
) -> Any:
    substitute = _OfImage(stock, loss)
    args = prototypes, weights, _Image(loss, [len(masks)], masks, boxes, areas)
    errors = _errors.get()
    return substitute.rescue(errors[0], *args) if errors else substitute.run(*args)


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


def example(stock: Function) -> MaskLoss:
    return _OfImage(stock, None)


@functools.lru_cache(maxsize=8)
def _crops_in_place(crop_mask: Any) -> bool:
    """From 8.4.83 it writes `masks *= ...`, and so needs less."""
    steps = dis.get_instructions(crop_mask) if hasattr(crop_mask, "__code__") else ()
    return any((step.opname, step.argval) == ("STORE_FAST", "masks") for step in steps)


class _Batch(NamedTuple):
    loss: Any
    counts: list[int]
    #: With `objects` and `boxes`, these are for each image and anchor.
    is_positive: Tensor
    #: A map of objects for each image if `overlap`, and else a mask for each object.
    masks: Tensor
    objects: Tensor
    boxes: Tensor
    #: Each object's image.
    images: Tensor
    size: Tensor
    #: An argument before 8.4, and then an attribute.
    overlap: tuple[bool, ...]

    @property
    def has_maps(self) -> bool:
        return bool(self.overlap[0] if self.overlap else self.loss.overlap)


class _OfBatch(MaskLoss):
    def __init__(self, method: Function, targets: _Batch) -> None:
        self.method, self.loss, self.overlap = method, targets.loss, targets.overlap
        self.crop_mask = method.__globals__.get("crop_mask")

    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        kept, working = (8, 8) if _crops_in_place(self.crop_mask) else (9, 12)
        return (kept, working) if has_gradients else (0, kept + working)

    def stock(self, prototypes: Tensor, weights: Tensor, batch: _Batch) -> Any:
        known = batch.is_positive, batch.masks, batch.objects, batch.boxes, batch.images
        return self.method(batch.loss, *known, prototypes, weights, batch.size, *batch.overlap)

    def pieces(self, stock: Function, most: int, _: Tensor, batch: _Batch) -> Iterator[Piece]:
        # From 8.3.215 to 8.4.82, boxes are cropped by another rule when there are under 50.
        least = 50 if "round" in names_in(self.crop_mask) else 1
        counts = batch.counts
        if "masks_i" in self.method.__code__.co_varnames:
            counts = counts[: len(batch.masks)]  # before 8.4.96, stock stops there
        for image, count in enumerate(counts):
            rows, anchors = slice(image, image + 1), batch.is_positive[image].nonzero()[:, 0]
            for run in runs(count, most, least):
                yield Piece((rows, rows), partial(self._share, stock, batch, image, anchors[run]))

    @staticmethod
    def _share(
        stock: Function,
        batch: _Batch,
        image: int,
        anchors: Tensor,
        prototypes: Tensor,
        weights: Tensor,
    ) -> Any:
        """The loss is a mean, here over a batch of one image that has only these anchors."""
        count, objects = len(anchors), batch.objects[image, anchors]
        if batch.has_maps:
            masks = batch.masks[image][None]
        else:
            own = (batch.images.view(-1) == image).nonzero()[:, 0]
            masks = batch.masks[own[objects.to(own.device)]]
            objects = torch.arange(count, device=objects.device)
        part = batch._replace(
            counts=[count],
            is_positive=batch.is_positive.new_ones((1, count)),
            masks=masks,
            objects=objects[None],
            boxes=batch.boxes[image, anchors][None],
            images=batch.images.new_zeros((count, 1)),
        )
        return stock(prototypes, weights[:, anchors], part) * (count / sum(batch.counts))

    def probes(self) -> Iterator[tuple[Any, ...]]:
        """Three images, with many positives, none and a few. The first and last have 4 objects."""
        counts, loss = [120, 0, 7], copy.copy(self.loss)
        order = scattered(3, 150, seed=0).argsort(1)
        batch = _Batch(
            loss,
            counts,
            is_positive=order < order.new_tensor(counts)[:, None],
            masks=(scattered(3, 10, 12, seed=1).abs() * 5).floor(),
            objects=order % 4,
            boxes=_boxes(450).view(3, 150, 4) * 4,
            images=(order.new_tensor(range(8))[:, None] // 4 * 2).float(),
            size=order.new_tensor([40, 48]).float(),
            overlap=self.overlap,
        )
        if not batch.has_maps:
            batch = batch._replace(masks=scattered(8, 10, 12, seed=1).gt(0).float())
        prototypes, weights = scattered(3, 32, 10, 12, seed=2), scattered(3, 150, 32, seed=3)
        yield prototypes.requires_grad_(), weights.requires_grad_(), batch


class _Image(NamedTuple):
    loss: Any
    counts: list[int]
    #: Each of these has a row for each positive.
    masks: Tensor
    boxes: Tensor
    areas: Tensor


class _OfImage(MaskLoss):
    def __init__(self, method: Function, loss: Any) -> None:
        self.method, self.loss = method, loss

    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        return 0, 17  # besides the masks, which the caller has made

    def stock(self, prototypes: Tensor, weights: Tensor, image: _Image) -> Any:
        return self.method(image.loss, image.masks, weights, prototypes, image.boxes, image.areas)

    def in_pieces(self, stock: Function, scratch: int, *args: Any) -> Tensor:
        is_probe = args[2].loss is not self.loss
        if _errors.get() == [] and not is_probe:  # `retry` starts again from the first image
            raise RuntimeError(f"tritonsafe: {self.describe(*args)} ran out of memory")
        return super().in_pieces(stock, scratch, *args)

    def pieces(self, stock: Function, most: int, _: Tensor, image: _Image) -> Iterator[Piece]:
        def share(run: slice, prototypes: Tensor, weights: Tensor) -> Any:
            masks, boxes, areas = image.masks[run], image.boxes[run], image.areas[run]
            part = _Image(image.loss, [len(masks)], masks, boxes, areas)
            return stock(prototypes, weights, part) * (len(masks) / len(image.masks))

        for run in runs(len(image.masks), most):
            yield Piece((slice(None), run), partial(share, run))

    def probes(self) -> Iterator[tuple[Any, ...]]:
        masks, boxes = scattered(121, 10, 12, seed=1).gt(0).float(), _boxes(121)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) / 120
        channels = self.loss.nm
        prototypes, weights = scattered(channels, 10, 12, seed=2), scattered(121, channels, seed=3)
        image = _Image(copy.copy(self.loss), [121], masks, boxes, areas)
        yield prototypes.requires_grad_(), weights.requires_grad_(), image


def _boxes(count: int) -> Tensor:
    """On 10 x 12 prototypes, with corners between pixels."""
    corners = scattered(count, 4, seed=4) * 2
    return corners + corners.new_tensor([2, 2, 9, 8])

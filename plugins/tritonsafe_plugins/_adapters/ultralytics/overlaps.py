"""The assigner's overlaps in pieces, for pairs that are too many to go in one call."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from tritonsafe._patches.pieces.joining import runs
from tritonsafe_plugins._families.arguments import Given
from tritonsafe_plugins._families.neighbourhoods import Neighbourhood, neighbourhoods
from tritonsafe_plugins._families.task_aligned.algorithm import Pairs
from tritonsafe_plugins._families.task_aligned.assigner import part

#: What the stock IoU functions need for each pair.
_IOU_BYTES = 200

#: YOLO26's segment assigner compares the masks of each box's best anchors, at most this many.
_ANCHORS_WITH_MASKS = 30


def _pixels(given: Given) -> int:
    masks = given.extra.get("gt_masks")
    return 0 if masks is None else int(masks.shape[-2] * masks.shape[-1])


def _mask_bytes(boxes: int, anchors: int, pixels: int) -> int:
    return pixels * (4 * boxes + 5 * min(anchors, _ANCHORS_WITH_MASKS * boxes))


def stock_bytes(given: Given, pairs: Pairs) -> int:
    images, boxes, anchors = pairs.shape
    need = len(pairs.row) * _IOU_BYTES
    if pixels := _pixels(given):  # it has a matrix of its own, too
        need += 5 * images * boxes * anchors + _mask_bytes(
            boxes, min(anchors, len(pairs.row)), pixels
        )
    return need


def in_pieces(
    iou: Callable[..., Tensor], given: Given, pairs: Pairs, scratch: int, is_known: bool
) -> Tensor:
    """Some boxes of one image at a time. `iou` takes a call, and its pairs' three indices."""
    images, count, anchors = pairs.shape
    found = given.boxes.new_empty(len(pairs.row))
    edges = torch.searchsorted(pairs.row, torch.arange(images + 1).to(pairs.row) * count).tolist()
    for image, (first, end) in enumerate(zip(edges, edges[1:])):
        box, anchor = pairs.box[first:end], pairs.anchor[first:end]
        has_windows = is_known and _pixels(given) and given.boxes.device.type == "cpu"
        if first == end:
            continue
        groups = _near(given, image, box, anchor, scratch) if has_windows else [None]
        for group in groups:
            members = box.unique() if group is None else group.members
            pixels = _pixels(given) if group is None else group.pixels
            each = anchors * (5 if pixels else _IOU_BYTES) + _mask_bytes(1, anchors, pixels)
            for run in runs(len(members), max(1, scratch // each)):
                places = box.new_full((count,), -1)
                places[members[run]] = torch.arange(run.stop - run.start, device=box.device)
                own = (places[box] >= 0).nonzero()[:, 0]
                some = _part(given, image, members[run], group)
                found[first + own] = iou(some, own * 0, places[box[own]], anchor[own]).to(found)
    return found


def _near(
    given: Given, image: int, box: Tensor, anchor: Tensor, scratch: int
) -> Iterator[Neighbourhood]:
    """A box's window holds its mask, and the boxes that its anchors predict."""
    masks, (members, counts) = given.extra["gt_masks"], box.unique_consecutive(return_counts=True)
    corners = (given.predicted[image, anchor] * given.extra["mask_scale"][image]).split(
        counts.tolist()
    )
    reach = torch.stack([torch.cat([x[:, :2].amin(0), x[:, 2:].amax(0)]) for x in corners]).float()
    for run in runs(len(members), max(1, scratch // _pixels(given) // 16)):
        some = masks[image : image + 1, members[run]][0].view(torch.uint8)
        for axis, is_set in enumerate((some.amax(1), some.amax(2))):
            places = torch.arange(is_set.shape[1])
            lowest = torch.where(is_set.bool(), places, len(places)).amin(1)
            reach[run, axis] = reach[run, axis].minimum(lowest)
            reach[run, axis + 2] = reach[run, axis + 2].maximum((is_set * places).amax(1))
    for group in neighbourhoods(reach, masks.shape[-2:]):
        yield group._replace(members=members[group.members])


def _part(given: Given, image: int, boxes: Tensor, window: Neighbourhood | None) -> Given:
    if window is None:
        return part(given, image, boxes)
    extra, one = dict(given.extra), slice(image, image + 1)
    masks = extra.pop("gt_masks")[one, boxes, window.rows, window.columns]
    some = part(given.but(extra=extra), image, boxes)
    some.extra.update(
        gt_masks=masks,
        proto=some.extra["proto"][..., window.rows, window.columns],
        mask_scale=_IntoWindow(some.extra["mask_scale"], window),
    )
    return some


class _IntoWindow:
    """For `boxes * mask_scale[images]`. Moving the boxes themselves would round their IoUs anew."""

    def __init__(self, scale: Tensor, window: Neighbourhood) -> None:
        self.scale, self.window = scale, window

    def __getitem__(self, images: Tensor) -> _IntoWindow:
        return _IntoWindow(self.scale[images], self.window)

    def __rmul__(self, boxes: Tensor) -> Any:
        corner = [self.window.columns.start, self.window.rows.start]
        return boxes * self.scale - boxes.new_tensor(corner * 2)

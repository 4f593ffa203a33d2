"""Resizing, projecting, pasting and bounding masks, where the stock code fits."""

import os

import torch
import torchvision
from torchvision.models.detection import roi_heads, transform
from torchvision.ops import boxes as box_ops

from plugins.common.scenarios.helpers import digest
from plugins.common.scenarios.stages import filled, small_boxes

SCENES = int(os.environ.get("TEST_SCENES", "12"))


def _number(least, most):
    return int(torch.randint(least, most + 1, (), device="cpu"))


def _described(x):
    """Its bits, and all else that a later step could see."""
    steps = [step for step, length in zip(x.stride(), x.shape) if length > 1]
    facts = type(x).__name__, str(x.dtype), str(x.device), tuple(x.shape), steps, x.requires_grad
    return (*facts, digest([x.float() if x.dtype == torch.bfloat16 else x]))


def _boxes(count, height, width, beyond=0.0):
    """From under a pixel to the whole image. Some are whole numbers, and they may lie `beyond` it."""
    size = torch.tensor([width, height])
    low = (torch.rand(count, 2) * (1 + 2 * beyond) - beyond) * size
    boxes = torch.cat([low, low + torch.rand(count, 2) ** 4 * size], 1)
    boxes[::3] = boxes[::3].round()
    return boxes


def _masks(scene):
    """Noise within boxes, with a full mask, in each dtype and layout by turns."""
    count, height, width = _number(1, 30), _number(1, 400), _number(1, 400)
    masks = torch.zeros(count, height, width, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(
        masks, _boxes(count, height, width).long().tolist()
    ):
        mask[top : bottom + 1, left : right + 1].random_(256)
    masks[-1] = 1
    masks = masks > 100 if scene % 2 else masks
    by_column = masks.transpose(1, 2).contiguous().transpose(1, 2)
    by_pixel = masks.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    return (masks, by_column, by_pixel, masks[:, ::2, ::3], masks[:1].expand_as(masks))[scene % 5]


def _resized(masks, min_size=150, fixed_size=None, size=None):
    image, target = torch.rand(3, *(size or masks.shape[-2:])), {"masks": masks, "name": "cells"}
    image, result = transform._resize_image_and_masks(image, min_size, 500, target, fixed_size)
    assert result is target and list(target) == ["masks", "name"]
    return image, target["masks"]


def _projected(masks, count=9, side=28):
    boxes, matched = (
        _boxes(count, *masks.shape[-2:], beyond=0.1),
        torch.randint(len(masks), (count,)),
    )
    return roi_heads.project_masks_on_boxes(masks, boxes, matched, side)


def _pasted(count, size, padding=1):
    masks = torch.rand(count, 1, 28, 28)
    return roi_heads.paste_masks_in_image(masks, _boxes(count, *size), size, padding)


def case_resizing_scenes():
    found = []
    for scene in range(SCENES):
        masks, fixed_size = _masks(scene), (_number(1, 300), _number(1, 300))
        side = min(masks.shape[1:])
        for sizes in ((_number(50, 300), None), (side, None), (2 * side, None), (0, fixed_size)):
            found += map(_described, _resized(masks, *sizes))
    return found


def case_projecting_scenes():
    every = [_masks(scene) for scene in range(SCENES)]
    return [_described(_projected(x, _number(0, 2 * len(x)), _number(1, 28))) for x in every]


def case_pasting_scenes():
    sizes = [(_number(1, 400), _number(1, 400)) for _ in range(SCENES)]
    return [_described(_pasted(_number(1, 20), size, _number(0, 2))) for size in sizes]


def case_bounding_scenes():
    every = [_masks(scene) for scene in range(SCENES)]
    return [_described(box_ops.masks_to_boxes(x[x.flatten(1).bool().any(1)])) for x in every]


def _attempt(function, *arguments, **options):
    try:
        result = function(*arguments, **options)
    except Exception as error:
        return repr(error)
    return [_described(x) for x in (result if isinstance(result, tuple) else [result])]


def case_odd_masks():
    masks = filled(small_boxes(12, 120), 120)
    as_pil_has_them = (masks * 255).view(torch.bool)
    every = [
        masks.float() * 2.5,
        masks.long(),
        as_pil_has_them,
        masks[:0],
        masks[0],
        masks[:, None],
    ]
    steps = _resized, _projected, box_ops.masks_to_boxes
    found = [_attempt(step, x) for x in every for step in steps]
    found += [_attempt(_resized, masks, size=(119, 60)), _attempt(_resized, masks, min_size=0)]
    if hasattr(torchvision, "tv_tensors"):
        for kind in ("TVTensor", "Tensor"):
            with torchvision.tv_tensors.set_return_type(kind):
                found += [_attempt(step, torchvision.tv_tensors.Mask(masks)) for step in steps]
    for mode in (torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            found += [*(_attempt(step, masks) for step in steps), _attempt(_pasted, 3, (50, 60))]
    return found


def case_noise_on_many_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        return _attempt(_resized, torch.rand(3, 100, 120) > 0.5)
    finally:
        torch.set_num_threads(threads)


def case_odd_boxes():
    masks, logits, found = filled(small_boxes(2, 40), 40), torch.rand(2, 1, 28, 28), []
    for odd in ([9, 9, 3, 3], [40, 40, 40, 40], [50, 5, 60, 9], [-9, -9, -1, -1], [5, -30, 9, -20]):
        for dtype in (torch.float32, torch.float64):
            boxes = torch.tensor([[1, 1, 30, 30], odd], dtype=dtype)
            found += [
                _attempt(roi_heads.project_masks_on_boxes, masks, boxes, torch.arange(2), 7),
                _attempt(roi_heads.paste_masks_in_image, logits.to(dtype), boxes, (40, 40)),
            ]
    boxes = small_boxes(2, 40)
    for arguments in (
        (logits, boxes * float("nan"), (40, 40)),
        (logits, boxes[:1], (40, 40)),
        (logits[:0], boxes[:0], (40, 40)),
        (logits, boxes, torch.tensor([40, 40])),
        (logits.expand(2, 3, 28, 28), boxes.long(), [40, 40]),
        (logits.clone().requires_grad_(), boxes, (40, 40)),
    ):
        found.append(_attempt(roi_heads.paste_masks_in_image, *arguments))
    return found


def case_ordinary_tensors():
    """Results whose pages are not filled. They and the arguments can still be resized."""
    boxes, matched = small_boxes(140, 100), torch.arange(140)
    masks = filled(boxes, 100)
    results = [
        _resized(masks, 500)[1],
        roi_heads.project_masks_on_boxes(masks, boxes, matched, 28),
        _pasted(9, (1000, 1000)),
        box_ops.masks_to_boxes(masks),
    ]
    found = [_described(x.clone()) for x in results]
    for x in (*results, masks, boxes, matched):
        x.resize_(x.numel() + 1)
    return found


def case_captured():
    masks, boxes = filled(small_boxes(12, 120), 120), small_boxes(12, 120)
    logits, image = torch.rand(12, 1, 28, 28), torch.rand(3, 120, 120)
    resize, project, paste = map(
        torch.jit.script,
        (
            transform._resize_image_and_masks,
            roi_heads.project_masks_on_boxes,
            roi_heads.paste_masks_in_image,
        ),
    )
    traced = torch.jit.trace(
        lambda x: roi_heads.project_masks_on_boxes(x, boxes, torch.arange(12), 7), masks * 0
    )
    return [
        resize(image, 150, 200, {"masks": masks})[1]["masks"],
        project(masks, boxes, torch.arange(12), 7),
        paste(logits, boxes, (120, 120)),
        traced(masks),
    ]


def case_compiled():
    boxes = small_boxes(12, 120)
    project = torch.compile(roi_heads.project_masks_on_boxes, backend="eager", fullgraph=True)
    return project(filled(boxes, 120), boxes, torch.arange(12), 7)


def _costs(count):
    from support import gpu_costs

    boxes = small_boxes(count, 120)
    masks, image = filled(boxes, 120), torch.rand(3, 120, 120)
    logits, matched = torch.rand(count, 1, 28, 28), torch.arange(8)
    steps = {
        "resizing": lambda: transform._resize_image_and_masks(image, 150, 200, {"masks": masks}),
        "projecting": lambda: roi_heads.project_masks_on_boxes(masks, boxes[:8], matched, 28),
        "pasting": lambda: roi_heads.paste_masks_in_image(logits, boxes, (120, 120)),
    }
    found = {}
    for name, step in steps.items():
        step()  # a first call runs the probes
        with gpu_costs.counting() as costs:
            step()
        found[name] = costs.launches, costs.syncs, costs.torch_bytes
    return found


def case_costs():
    """For a GPU: each step's launches, syncs and bytes moved, by the number of masks."""
    return {count: _costs(count) for count in (10, 100)}

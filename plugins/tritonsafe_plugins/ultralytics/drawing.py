"""`Annotator.masks`, which paints a prediction's masks on its image."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import (
    OWN_CODE,
    Workload,
    risky_lengths,
    run_in_pieces,
    split_rows,
    stock_or_rescue,
    take_rows,
    unwatched,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.installed import Function, by_name
from tritonsafe_plugins.common.scenes import scrambled

#: Stock's peak for each mask and pixel: with `im_gpu`, before 8.4.109, and without.
_OLD_BYTES, _BYTES = 24, 9


class _Drawing(NamedTuple):
    """The arguments that we read. A release may lack some."""

    #: `(masks, height, width)`, and a colour for each.
    masks: Any = None
    colors: Any = None
    #: The `(3, height, width)` image, at the masks' size.
    im_gpu: Any = None
    alpha: Any = None
    retina_masks: Any = None

    @classmethod
    def of(cls, named: dict[str, Any]) -> _Drawing:
        return cls(*map(named.get, cls._fields))


def masks(stock: Function, annotator: Any, /, *args: Any) -> Any:
    function = unwatched(stock)
    named = by_name(function, args)
    drawing = _Drawing.of(named)
    if not (isinstance(drawing.masks, Tensor) and drawing.masks.dim() == 3):
        return stock(annotator, *args)
    count, device = len(drawing.masks), drawing.masks.device
    sides = annotator.im.size if annotator.pil else annotator.im.shape[:2]
    pixels = max(math.prod(sides), math.prod(drawing.masks.shape[1:]))

    def rescue() -> None:
        scales_masks = _scales_masks(function, annotator, named)
        paint = partial(_paint, function, annotator, drawing, scales_masks)
        run_in_pieces(paint, count, pixels * _OLD_BYTES, device)

    peak = count * pixels * (_BYTES if drawing.im_gpu is None else _OLD_BYTES)
    workload = Workload("draw_masks", f"{count:,} masks", peak, device, count)
    return stock_or_rescue(workload, lambda: function(annotator, *args), rescue, OWN_CODE)


def _paint(
    function: Function, annotator: Any, drawing: _Drawing, scales_masks: bool, most: int
) -> None:
    """Each mask dims the image, and a pixel gains the brightest of its masks' colours."""
    scope, device = function.__globals__, drawing.masks.device
    image = np.array(annotator.im) if annotator.pil else annotator.im
    if scales_masks and not drawing.retina_masks:
        canvas = torch.as_tensor(image).to(device).float() / 255.0
    else:
        canvas = drawing.im_gpu.to(device).flip(0).permute(1, 2, 0)
    colours = (
        torch.tensor(drawing.colors, device=device, dtype=torch.float32) / 255.0 * drawing.alpha
    )
    left, brightest = torch.ones_like(canvas[..., :1]), torch.zeros_like(canvas)
    for run in split_rows(len(drawing.masks), most, avoid=risky_lengths(drawing.masks, canvas)):
        some = drawing.masks[run]
        if scales_masks and not drawing.retina_masks:
            some = scope["ops"].scale_masks(some[None].float(), image.shape[:2])[0] > 0.5
        left *= (1 - some[..., None] * drawing.alpha).prod(0)
        for channel, shades in enumerate(colours[run].T):
            plane = brightest[..., channel]
            plane.copy_(plane.maximum((some * shades[:, None, None]).amax(0)))
    painted: Any = ((canvas * left + brightest) * 255).byte()
    painted = painted if isinstance(image, Tensor) else painted.cpu().numpy()
    if not (scales_masks or drawing.retina_masks):
        painted = (scope.get("scale_image") or scope["ops"].scale_image)(painted, image.shape)
    image[:] = painted
    if annotator.pil:
        annotator.fromarray(image)


def _scales_masks(function: Function, annotator: Any, named: dict[str, Any]) -> bool:
    """From 8.3.216 the masks are scaled to the image. Before, the painted image is scaled."""
    drawing, probe = _Drawing.of(named), dict(named)
    probe["masks"] = (scrambled(6, 8, 8, seed=1000) > 0.6).to(drawing.masks)
    probe["colors"] = take_rows(drawing.colors, [row % len(drawing.colors) for row in range(6)])
    if drawing.im_gpu is not None:
        probe["im_gpu"] = scrambled(3, 8, 8, seed=2000).to(drawing.masks.device)

    def small_annotator() -> Any:
        small, side = copy.copy(annotator), 8 if drawing.retina_masks else 16
        small.pil, small.im = False, (scrambled(side, side, 3, seed=3000) * 255).byte().numpy()
        return small

    expected = small_annotator()
    function(expected, *probe.values())
    for scales_masks in (True,) if drawing.im_gpu is None else (True, False):
        found = small_annotator()
        _paint(function, found, _Drawing.of(probe), scales_masks, most=4)
        if abs(found.im.astype(int) - expected.im.astype(int)).max() <= 1:
            return scales_masks
    raise Mismatch("the installed code follows rules of its own")

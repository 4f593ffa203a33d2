"""`Annotator.masks`, which paints a prediction's masks on its image."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonsafe._patches.pieces.chunking import risky_lengths, runs, shrinking
from tritonsafe._patches.pieces.rows import take
from tritonsafe._patches.rescue import OWN_CODE, Load
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.arguments import Given, parameters_of
from tritonsafe_plugins.common.scenes import scrambled

#: Stock's peak for each mask and pixel: with `im_gpu`, before 8.4.109, and without.
_OLD_BYTES, _BYTES = 24, 9


def masks(stock: Any, annotator: Any, /, *args: Any) -> Any:
    function = stock.__func__
    given = Given(**dict(zip(parameters_of(function), args)))
    if not (isinstance(given.masks, Tensor) and given.masks.dim() == 3):
        return stock(annotator, *args)
    sides = annotator.im.size if annotator.pil else annotator.im.shape[:2]
    pixels = max(math.prod(sides), math.prod(given.masks.shape[1:]))
    count, each = len(given.masks), pixels * (_BYTES if given.im_gpu is None else _OLD_BYTES)

    def rescue() -> None:
        paint = partial(
            _paint, function, annotator, given, _scales_masks(function, annotator, given)
        )
        shrinking(paint, count, pixels * _OLD_BYTES, load.device)

    load = Load("draw_masks", f"{count:,} masks", count * each, given.masks.device, count)
    return load.run(lambda: function(annotator, *args), rescue, OWN_CODE)


def _paint(function: Any, annotator: Any, given: Given, scales_masks: bool, most: int) -> None:
    """Each mask dims the image, and a pixel gains the brightest of its masks' colours."""
    scope, device = function.__globals__, given.masks.device
    image = np.array(annotator.im) if annotator.pil else annotator.im
    if scales_masks and not given.retina_masks:
        canvas = torch.as_tensor(image).to(device).float() / 255.0
    else:
        canvas = given.im_gpu.to(device).flip(0).permute(1, 2, 0)
    colours = torch.tensor(given.colors, device=device, dtype=torch.float32) / 255.0 * given.alpha
    left, brightest = torch.ones_like(canvas[..., :1]), torch.zeros_like(canvas)
    for run in runs(len(given.masks), most, avoid=risky_lengths(given.masks, canvas)):
        some = given.masks[run]
        if scales_masks and not given.retina_masks:
            some = scope["ops"].scale_masks(some[None].float(), image.shape[:2])[0] > 0.5
        left *= (1 - some[..., None] * given.alpha).prod(0)
        for channel, shades in enumerate(colours[run].T):
            plane = brightest[..., channel]
            plane.copy_(plane.maximum((some * shades[:, None, None]).amax(0)))
    painted: Any = ((canvas * left + brightest) * 255).byte()
    painted = painted if isinstance(image, Tensor) else painted.cpu().numpy()
    if not (scales_masks or given.retina_masks):
        painted = (scope.get("scale_image") or scope["ops"].scale_image)(painted, image.shape)
    image[:] = painted
    if annotator.pil:
        annotator.fromarray(image)


def _scales_masks(function: Any, annotator: Any, given: Given) -> bool:
    """From 8.3.216 the masks are scaled to the image. Before, the painted image is scaled."""
    device, side = given.masks.device, 8 if given.retina_masks else 16
    probe = given.but(
        masks=(scrambled(6, 8, 8, seed=1000) > 0.6).to(given.masks),
        colors=take(given.colors, [row % len(given.colors) for row in range(6)]),
    )
    if given.im_gpu is not None:
        probe.im_gpu = scrambled(3, 8, 8, seed=2000).to(device)

    def painted(paint: Any) -> Any:
        trying = copy.copy(annotator)
        trying.pil, trying.im = False, (scrambled(side, side, 3, seed=3000) * 255).byte().numpy()
        paint(trying)
        return trying.im.astype(int)

    expected = painted(lambda x: function(x, *vars(probe).values()))
    for scales in (True,) if given.im_gpu is None else (True, False):
        if (
            abs(
                painted(lambda x, scales=scales: _paint(function, x, probe, scales, 4)) - expected
            ).max()
            <= 1
        ):
            return scales
    raise Mismatch("the installed code follows rules of its own")

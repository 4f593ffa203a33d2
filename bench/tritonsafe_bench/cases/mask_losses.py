"""Each installed framework's mask loss with its backward pass, patched and stock.

A loss that fits runs the stock code, so those rows give the patch's cost, except that on a CPU
ultralytics' works only inside small boxes. For the others, our contender is told that the whole
does not fit, and stock has all the memory that it wants.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable, Iterator, NamedTuple, Sequence
from unittest import mock

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.plugin import Substitute
from tritonsafe_bench.cases.frameworks import missing
from tritonsafe_bench.contest import OURS, Case, Contender, Contest

_ANCHORS, _OBJECTS = 8400, 20

Loss = Callable[[Tensor, Tensor], Any]


class _Size(NamedTuple):
    images: int
    positives: int
    side: int
    in_pieces: bool = False
    #: A box's side as a share of the image's, for a loss that is cropped to it.
    box: float | None = None

    def __str__(self) -> str:
        way = "in pieces" if self.in_pieces else "fits"
        if self.box:
            way = f"boxes {self.box:.0%} as wide, {way}"
        return f"{self.images} x {self.positives:,} positives on {self.side} x {self.side}, {way}"


def _ultralytics(size: _Size, device: torch.device) -> tuple[Loss, int, int]:
    from ultralytics.utils.loss import v8SegmentationLoss

    loss = object.__new__(v8SegmentationLoss)
    loss.overlap, method = True, loss.calculate_segmentation_loss
    order = torch.rand(size.images, _ANCHORS, device=device).argsort(1)
    box = (size.box or 1) * size.side * 4
    corners = torch.rand(size.images, _ANCHORS, 2, device=device) * (size.side * 4 - box)
    maps = torch.randint(_OBJECTS + 1, (size.images, size.side, size.side), device=device)
    targets = (
        order < size.positives,
        maps.float(),
        order % _OBJECTS,
        torch.cat([corners, corners + box], 2),
        torch.arange(size.images, device=device).repeat_interleave(_OBJECTS)[:, None],
    )
    last = [corners.new_tensor([size.side * 4] * 2), True][: method.__code__.co_argcount - 8]
    return lambda *inputs: method(*targets, *inputs, *last), 32, 32


def _rtmdet(size: _Size, device: torch.device) -> tuple[Loss, int, int]:
    importlib.import_module("mmdet.utils").register_all_modules()
    head = importlib.import_module("mmdet.models.dense_heads").RTMDetInsHead(
        num_classes=1,
        in_channels=8,
        feat_channels=8,
        norm_cfg={"type": "BN"},
        anchor_generator={"type": "MlvlPointGenerator", "offset": 0, "strides": [8, 16, 32]},
    )
    anchors = torch.randperm(_ANCHORS, device=device)[: size.positives]
    points = torch.rand(size.positives, 2, device=device) * size.side * 8
    sample = SimpleNamespace(
        pos_priors=torch.cat([points, torch.full_like(points, 8)], 1),
        pos_inds=anchors,
        pos_assigned_gt_inds=anchors % _OBJECTS,
    )
    truth = SimpleNamespace(masks=torch.rand(_OBJECTS, *[size.side * 8] * 2, device=device) < 0.3)
    targets = [sample] * size.images, [truth] * size.images
    return lambda *inputs: head.loss_mask_by_feat(*inputs, *targets), 8, head.num_gen_params


class _Work(NamedTuple):
    module: str
    name: str
    #: The loss, and the channels of its two inputs.
    make: Callable[[_Size, torch.device], tuple[Loss, int, int]]
    #: About the most that stock needs, for each positive and pixel.
    bytes_per_pixel: int
    sizes: Sequence[_Size]


_WORK = [
    _Work(
        "ultralytics",
        "ultralytics",
        _ultralytics,
        22,
        [
            _Size(4, 20, 160, box=0.125),
            _Size(16, 70, 160, box=0.125),
            _Size(16, 70, 160, box=0.6),
            _Size(2, 1000, 160, box=0.04),
            _Size(1, 1000, 320, in_pieces=True, box=0.125),
        ],
    ),
    _Work(
        "mmdet",
        "RTMDet-Ins",
        _rtmdet,
        320,
        [_Size(2, 20, 80), _Size(8, 50, 80), _Size(1, 1000, 160, in_pieces=True)],
    ),
]


def _contest(work: _Work, size: _Size, device: torch.device) -> Contest:
    torch.manual_seed(0)
    loss, channels, weights = work.make(size, device)
    shapes = (size.images, channels, size.side, size.side), (size.images, _ANCHORS, weights)
    inputs = [(torch.rand(shape, device=device) - 0.5).requires_grad_() for shape in shapes]

    def step() -> Any:
        value = loss(*inputs)
        torch.autograd.grad(value, inputs)
        return value.detach()

    def patched() -> Any:
        short = mock.patch.object(Substitute, "fits", lambda self, needs, _: needs < 1e9)
        with short if size.in_pieces else contextlib.nullcontext():
            return step()

    def rounded(value: Tensor) -> Tensor:
        return value.bfloat16() if size.in_pieces else value

    needs = size.images * size.positives * size.side**2 * work.bytes_per_pixel
    ours = Contender(OURS, patched, rounded, prepare=tritonsafe.activate)
    stock = Contender("stock", step, rounded, prepare=tritonsafe.deactivate, needs_bytes=needs)
    return Contest([ours, stock], least_rounds=3 if size.in_pieces else 9)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for work in _WORK:
        if importlib.util.find_spec(work.module) is None:
            yield Case("mask_losses", work.name, partial(missing, work.module))
            continue
        for size in work.sizes:
            yield Case("mask_losses", f"{work.name}, {size}", partial(_contest, work, size, device))

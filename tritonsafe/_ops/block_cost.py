"""DETR's matching cost. It is not public: the built-in plugins call it."""

from __future__ import annotations

from functools import partial
from typing import Iterator

import torch
from torch import Tensor

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, kernel, with_scratch
from tritonsafe._dispatch.registry import Case, Op
from tritonsafe._ops import samples
from tritonsafe_kernels.block_cost import fallback
from tritonsafe_kernels.block_cost.fallback import Batch, Rules

_RULES = {
    "DETR": Rules(5, 2, partner=2),
    "DINO": Rules(5, 2, "adds", 1e-6),
    "RF-DETR": Rules(5, 2, "floors", 1e-7, clamps_sizes=True, partner=1),
    "ultralytics": Rules(5, 2, "yolo", 1e-7, partner=2),
}


def _batch(device: torch.device, count: int, queries: int) -> Batch:
    """Three images, of which one is empty. Some boxes are equal, tiny, flat or inverted."""
    predicted = samples.scrambled(3, queries, 4, below=997).float() / 997
    boxes = samples.scrambled(count, 4, below=991, seed=3).float() / 991
    for x in (predicted[0], boxes):
        x[:4] = x.new_tensor([[5, 5, 2, 3], [1, 1, 0.002, 0.003], [3, 4, 0, 2], [3, 4, 1, -1]]) / 10
    images = torch.arange(count, device="cpu").gt(count // 2) * 2
    by_class = samples.scrambled(count, queries, below=983, seed=5).float() / 400 - 1
    return Batch(*(x.to(device) for x in (predicted, boxes, images, by_class)))


def _samples_like(batch: Batch, rules: Rules) -> Iterator[Arguments]:
    sample = _batch(batch.boxes.device, 9, 70)
    yield Batch(*(x.to(like.dtype) for x, like in zip(sample, batch))), rules


def _call(batch: Batch, rules: Rules, backend: str) -> Tensor:
    return BLOCK_COST(backend, batch.boxes.device, batch, rules)  # type: ignore[no-any-return]


def _cases(device: torch.device, full_size: bool) -> Iterator[Case]:
    batch = _batch(device, *((2000, 3900) if full_size else (5, 70)))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        own = batch._replace(predicted=batch.predicted.to(dtype))
        for name, rules in _RULES.items():
            reference = partial(BLOCK_COST.reference.function, own, rules)
            yield Case(f"{name}, {dtype}", partial(_call, own, rules), reference)


BLOCK_COST: Op = Op(
    "block_cost",
    with_scratch(fallback.costs),
    kernel(launcher("block_cost", "costs"), check_inputs=_samples_like, oldest_triton=(2, 1)),
    samples=lambda device: ((_batch(device, 9, 70), rules) for rules in _RULES.values()),
    cases=_cases,
    is_public=False,
)

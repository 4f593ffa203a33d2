"""What `tritonsafe selftest` compares: each public op with the torch code that it stands for."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import tritonsafe
from tritonsafe._dispatch import availability
from tritonsafe._ops import samples
from tritonsafe_kernels.match import dense
from tritonsafe_kernels.match.rules import RULES, Options

#: One of each word size. Each dtype costs a compilation, which is what the minute goes on.
_DTYPES = (torch.bool, torch.float16, torch.float32, torch.int64)


class Case(NamedTuple):
    op: str
    name: str
    ours: Callable[[str], Any]
    stock: Callable[[], Any]
    is_large: bool = False


def _put(x: Tensor, key: Any, value: Tensor) -> Tensor:
    x[key] = value
    return x


def _moving(op: str, x: Tensor) -> tuple[Callable[..., Any], Callable[[], Any]]:
    rows = (torch.arange(len(x) // 2) * 2).flip(0).to(x.device)
    spread = samples.scrambled(9, x.shape[1], below=len(x)).to(x.device)
    parts = [x[:5], x[:0], x[5:], x[::3]]
    pairs: dict[str, tuple[Callable[..., Any], Callable[[], Any]]] = {
        "nonzero": (partial(tritonsafe.nonzero, x), x.nonzero),
        "masked_select": (
            lambda **backend: tritonsafe.masked_select(x, x.flip(0) != 0, **backend),
            lambda: x[x.flip(0) != 0],
        ),
        "reshape": (partial(tritonsafe.reshape, x[:, 1:], (-1,)), lambda: x[:, 1:].reshape(-1)),
        "index": (partial(tritonsafe.index, x, rows.cpu()), lambda: x[rows]),
        "index_put_": (
            lambda **backend: tritonsafe.index_put_(
                x.clone(), rows, x[: len(rows)].cpu(), **backend
            ),
            lambda: _put(x.clone(), rows, x[: len(rows)]),
        ),
        "gather": (partial(tritonsafe.gather, x, 0, spread), lambda: x.gather(0, spread)),
        "index_select": (partial(tritonsafe.index_select, x, 0, rows), lambda: x[rows]),
        "stack": (
            lambda **backend: tritonsafe.stack(parts, **backend).data,
            lambda: pad_sequence(parts, batch_first=True),
        ),
        "pack": (
            lambda **backend: tritonsafe.pack(parts, **backend).data,
            lambda: torch.cat(parts),
        ),
    }
    return pairs[op]


def _matching(device: torch.device, scale: int) -> Iterator[Case]:
    boxes, anchors = samples.awkward_matching(device)
    anchors = torch.cat([anchors + 7.3 * shift for shift in range(scale)])
    special = boxes.clone()
    special[0], special[1], special[2, 0], special[3, 3] = 9, -50, float("nan"), float("inf")
    for (name, rules), low_quality in itertools.product(RULES.items(), ("ties", "first")):
        for kind, some in (("ties and duplicates", boxes), ("zero area, NaN and inf", special)):
            options = Options(rules, (0.3, 0.7), (0, -1, 1), low_quality, 0.0, None, "union", None)
            ours = partial(
                tritonsafe.match_boxes,
                *(some, anchors),
                rules=name,
                thresholds=options.thresholds,
                low_quality=low_quality,
            )
            stock = partial(dense.match_whole, some, anchors, options)
            yield Case("match_boxes", f"{name}, {low_quality}, {kind}", _by_backend(ours), stock)


def _by_backend(function: Callable[..., Any]) -> Callable[[str], Any]:
    return lambda backend: function(backend=backend)


def _past_32_bits(device: torch.device) -> Case:
    hits = torch.tensor([[0], [2**31 - 1], [2**31], [2**32 + 1]], device=device)

    def ours(backend: str) -> Tensor:
        mask = torch.zeros(2**32 + 3, dtype=torch.bool, device=device)
        for (position,) in hits.tolist():
            mask[position] = True
        return tritonsafe.nonzero(mask, backend=backend)

    return Case("nonzero", "offsets past 2^32", ours, lambda: hits, is_large=True)


def cases(op: str, device: torch.device) -> Iterator[Case]:
    is_quick = device.type == "cuda" and not availability.is_interpreted()
    if op == "match_boxes":
        yield from _matching(device, 200 if is_quick else 2)
        return
    rows = 20_011 if is_quick else 211
    for dtype in _DTYPES:
        x = samples.scrambled(rows, 48, below=7).sub(3).relu().to(device, dtype)
        layouts = {"contiguous": x, "transposed": x.t().contiguous().t()}
        if dtype.is_floating_point:
            x[0, :3] = torch.tensor([float("nan"), -0.0, float("inf")])
        for layout, given in layouts.items():
            ours, stock = _moving(op, given)
            yield Case(op, f"{dtype}, {layout}", _by_backend(ours), stock)
    if is_quick and op == "nonzero":
        yield _past_32_bits(device)
    if is_quick and op == "index_select":
        host, rows_wanted = x.cpu().pin_memory(), torch.arange(0, rows, 7)
        ours = partial(tritonsafe.index_select, host, 0, rows_wanted, device=device)
        yield Case(op, "pinned host memory", _by_backend(ours), lambda: x[rows_wanted])

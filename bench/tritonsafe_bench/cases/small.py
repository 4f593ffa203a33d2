"""What each op, and the guard, adds to torch on input too small for anything but overhead."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import tritonsafe
from tritonsafe_bench.cases import inputs
from tritonsafe_bench.contest import OURS, Case, Contender, Contest

_NAMES = (
    "nonzero",
    "masked_select",
    "reshape",
    "view",
    "index",
    "index_put_",
    "gather",
    "index_select",
    "stack",
    "pack",
    "guarded subscript",
    "guarded view",
)


def _subscript() -> Callable[[Tensor, Tensor], Tensor]:
    def function(x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    return function


def _view() -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        return x.view(2, -1)

    return function


def _contest(name: str, device: torch.device) -> Contest:
    x, rows = inputs.boxes(8).to(device), torch.tensor([5, 0, 2], device=device)
    mask, spread, values, parts = x > 400, rows[:, None].repeat(1, 4), x[rows], [x, x[:3]]
    subscript, view = tritonsafe.guard(_subscript()), tritonsafe.guard(_view())
    plain_subscript, plain_view = _subscript(), _view()

    def put() -> Tensor:
        x[rows] = values
        return x

    ways: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "nonzero": (lambda: tritonsafe.nonzero(mask), lambda: torch.nonzero(mask)),
        "masked_select": (lambda: tritonsafe.masked_select(x, mask), lambda: x.masked_select(mask)),
        "reshape": (lambda: tritonsafe.reshape(x, (2, -1)), lambda: x.reshape(2, -1)),
        "view": (lambda: tritonsafe.view(x, (2, -1)), lambda: x.view(2, -1)),
        "index": (lambda: tritonsafe.index(x, rows), lambda: x[rows]),
        "index_put_": (lambda: tritonsafe.index_put_(x, rows, values), put),
        "gather": (lambda: tritonsafe.gather(x, 0, spread), lambda: x.gather(0, spread)),
        "index_select": (
            lambda: tritonsafe.index_select(x, 0, rows),
            lambda: x.index_select(0, rows),
        ),
        "stack": (
            lambda: tritonsafe.stack(parts).data,
            lambda: pad_sequence(parts, batch_first=True),
        ),
        "pack": (lambda: tritonsafe.pack(parts).data, lambda: torch.cat(parts)),
        "guarded subscript": (lambda: subscript(x, rows), lambda: plain_subscript(x, rows)),
        "guarded view": (lambda: view(x), lambda: plain_view(x)),
    }
    return Contest([Contender(OURS, ways[name][0]), Contender("eager torch", ways[name][1])])


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for name in _NAMES:
        yield Case("small", f"{name}, 8 x 4", partial(_contest, name, device), name == "nonzero")

"""`reshape`, and indexing a table on the device or, from a GPU, on the host."""

from __future__ import annotations

from functools import partial
from typing import Callable, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases import inputs
from tritonsafe_bench.contest import OURS, Case, Contender, Contest

_ROWS, _COLUMNS, _CHOSEN = 200_000, 128, 20_000


def _indexing(op: str, home: torch.device, device: torch.device) -> Contest:
    x = torch.rand(_ROWS, _COLUMNS, device=home)
    x = x if home == device else x.pin_memory()
    rows = torch.randperm(_ROWS, generator=inputs.generator())[:_CHOSEN].to(device)
    spread, values = rows[:, None].repeat(1, _COLUMNS), torch.rand(_CHOSEN, _COLUMNS, device=device)
    copy = x.clone()

    def put() -> Tensor:
        copy[rows.to(home)] = values.to(home)
        return copy

    ways: dict[str, tuple[Callable[[], Tensor], Callable[[], Tensor]]] = {
        "index": (partial(tritonsafe.index, x, rows), lambda: x[rows.to(home)]),
        "index_put_": (partial(tritonsafe.index_put_, x, rows, values), put),
        "gather": (
            partial(tritonsafe.gather, x, 0, spread, device=device),
            lambda: x.gather(0, spread.to(home)).to(device),
        ),
        "index_select": (
            partial(tritonsafe.index_select, x, 0, rows, device=device),
            lambda: x.index_select(0, rows.to(home)).to(device),
        ),
    }
    contenders = [Contender(OURS, ways[op][0]), Contender(".to() and indexing", ways[op][1])]
    if home != device and op == "index_select":
        contenders.append(Contender("whole table .to()", lambda: x.to(device)[rows]))
    if home == device:
        moved = _CHOSEN * _COLUMNS * (16 if op == "gather" else 8)
        return Contest(contenders, moved, has_backends=True)
    # `index` leaves its result on the host, so its rows never cross the link.
    crossing = None if op == "index" else _CHOSEN * _COLUMNS * 4
    return Contest(contenders, crossing, has_backends=True, reads_host=True)


def _reshape(rows: int, device: torch.device) -> Contest:
    x = torch.arange(256, dtype=torch.uint8, device=device).repeat(rows, 4096, 1).transpose(0, 1)
    contenders = [
        Contender(OURS, partial(tritonsafe.reshape, x, (-1, 256))),
        Contender("eager torch", lambda: x.reshape(-1, 256)),
    ]
    return Contest(contenders, 2 * x.numel(), has_backends=True)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for op in ("index", "index_put_", "gather", "index_select"):
        for home in dict.fromkeys([device, torch.device("cpu")]):
            name = f"{_CHOSEN:,} of {_ROWS:,} rows of {_COLUMNS} float32"
            if home != device:
                name += ", pinned"
            yield Case(op, name, partial(_indexing, op, home, device), op == "index_select")
    for rows in (16, 2100):
        name = f"{rows:,} MiB of uint8, transposed"
        if rows > 2048:
            name += " (past 2^31)"
        yield Case("reshape", name, partial(_reshape, rows, device), rows == 16, 4 * rows * 2**20)

"""`reduce_dict`, with which DETR's forks average their losses over the ranks, for the log.

A rank with no objects has no denoising losses, so its tensor is shorter than the others'. So each
call compares the keys first, which takes one upload, one small all-reduce and one host sync.
"""

from __future__ import annotations

import functools
import json
import zlib
from typing import Any, Callable

import torch
import torch.distributed as dist

from tritonsafe.plugin import report_repair
from tritonsafe_plugins._ranks.board import Board, store_of


@functools.lru_cache(maxsize=1)
def _is_on_every_rank(group: Any) -> bool:
    """A rank that is not patched would take our collective for the stock one."""
    if not store_of(group):
        return False
    board = Board(group, "losses")
    board.post("here", True)
    return board.decide("all here", board.gather("here") is not None)


def reduce_dict(stock: Callable[..., Any], losses: Any, /, *args: Any, **options: Any) -> Any:
    is_shared = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not (is_shared and _is_on_every_rank(dist.group.WORLD)):
        return stock(losses, *args, **options)
    like = next(iter(losses.values()), None)
    if like is None:
        like = torch.zeros((), device="cuda" if dist.get_backend() == "nccl" else "cpu")
    digest = zlib.crc32(json.dumps(sorted(map(str, losses))).encode())
    extremes = torch.tensor([digest, -digest], device=like.device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if sum(extremes.tolist()):
        every: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(every, list(losses))
        if lacking := sorted({key for keys in every for key in keys} - set(losses)):
            some = ", ".join(map(str, lacking[:3])) + ", ..." * (len(lacking) > 3)
            report_repair(
                "reduce_dict", f"this rank lacks the others' losses {some}; took them to be zero"
            )
            losses = {**losses, **dict.fromkeys(lacking, torch.zeros_like(like))}
    return stock(losses, *args, **options)

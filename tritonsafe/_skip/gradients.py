"""Whether the gradients of some optimisers are finite, with one answer for all the ranks."""

from __future__ import annotations

import functools
import math
from typing import Any, Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tritonsafe._data import journal
from tritonsafe._ddp.store import RankStore, store_of
from tritonsafe._nan.weights import norm_each
from tritonsafe._norms import layers

_has_given_up = False


def parameters(optimisers: Iterable[Any]) -> list[Tensor]:
    return [
        x for optimiser in optimisers for group in optimiser.param_groups for x in group["params"]
    ]


def _values(gradient: Any) -> Tensor:
    """What this rank holds of it, as a dense tensor."""
    local: Tensor = getattr(gradient, "_local_tensor", gradient)
    return local._values() if local.is_sparse else local


def _is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "_local_tensor") or hasattr(parameter, "_fsdp_flattened")


def _are_finite(gradients: list[Tensor]) -> bool:
    """One sync, unless a norm is not finite. That may only have overflowed."""
    if math.isfinite(torch.stack(norm_each(gradients)).sum().item()):
        return True
    return all(x.isfinite().all() for x in gradients)


def are_finite(weights: list[Tensor]) -> bool:
    """DDP has given every rank the same gradients, so only shards need a collective."""
    alike: dict[object, list[Tensor]] = {}
    with torch.no_grad():
        for gradient in (_values(x.grad) for x in weights if x.grad is not None):
            alike.setdefault((gradient.device, gradient.dtype), []).append(gradient)
        is_finite = all(map(_are_finite, alike.values()))
    shard = next(filter(_is_sharded, weights), None)
    if shard is None or journal.count_ranks() == 1:
        return is_finite
    failures = torch.tensor([int(not is_finite)], device=_values(shard).device)
    dist.all_reduce(failures)
    return not failures.item()


def is_so_on_any_rank(is_so: bool, topic: str) -> bool:
    """For a step whose gradients are not finite, which DDP's ranks all find together."""
    global _has_given_up
    models = layers.instances(DistributedDataParallel) if journal.count_ranks() > 1 else []
    groups = [x.process_group for x in models if store_of(x.process_group)]
    if _has_given_up or not groups:
        return is_so
    store = _store(groups[0])
    store.post(topic, [is_so])
    answers = store.gather(topic)
    _has_given_up = answers is None
    return is_so or any(x for (x,) in answers or ())


@functools.lru_cache(maxsize=1)
def _store(group: dist.ProcessGroup) -> RankStore:
    return RankStore(group, "skips")

"""A decoder whose denoising queries do not fit. Each image has two for each box of the fullest.

Most of the peak comes in the backward pass, where nothing can be tried again. So the need is
estimated before the decoder runs. In a rescue, the backward pass recomputes each layer.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tritonsafe import Replace
from tritonsafe.experimental import (
    Workload,
    callers,
    fits,
    functions_of,
    run_in_pieces,
    stock_or_rescue,
    tensors_in,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import memory
from tritonsafe_plugins.common.installed import has_text

#: Every batch has up to this many denoising queries, so no image is the cause of its need.
_USUAL = 200

#: For each pair of queries, in the backward pass: three floats in each of two heads, and the mask.
_BYTES_PER_PAIR = 28

#: With pieces this short, what does not fit is something else, and shorter ones are only slower.
_FEWEST_QUERIES = 64

_DONE = "the backward pass recomputes the decoder's layers, and attention takes two heads at a time"


def patch(target: str) -> Replace:
    """The row for the `forward` of a decoder that has `layers`, and takes the queries' mask."""
    return Replace(
        target,
        reason="the denoising queries of a crowded image overflow memory",
        replacement=forward,
    )


def forward(stock: Any, decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Among its arguments are the `(queries, queries)` mask, and `(images, queries, width)`."""
    as_called = functools.partial(stock, decoder, *args, **kwargs)
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    masks = [x for x in tensors if x.dim() == 2 and x.shape[0] == x.shape[1] > _USUAL]
    if not (masks and torch.is_grad_enabled() and isinstance(decoder.layers, nn.ModuleList)):
        return as_called()
    mask, layers, queries = masks[0], decoder.layers, len(masks[0])
    shapes = [x.shape for x in tensors if x.dim() == 3 and queries in x.shape[:2]]
    if not shapes:
        return as_called()
    images, width = shapes[0][:2].numel() // queries, max(shape[2] for shape in shapes)
    need = memory.detr_decoder(images, queries, width, len(layers), _kept_weights(layers[0], width))
    # The last query may look at any but the denoising ones. To count those takes a host sync.
    if not fits(need, mask.device) and mask[-1].count_nonzero() <= _USUAL:
        return as_called()

    def rescue() -> Any:
        parts = _parts([*decoder.children(), *args, *kwargs.values()])

        def with_queries_at_once(most: int) -> Any:
            with _recomputing(parts, queries, most):
                return as_called()

        one_layer = memory.detr_decoder(images, queries, width, layers=1, weights=0)
        return _in_largest_pieces(with_queries_at_once, queries, one_layer, mask.device)

    size = f"{images:,} x {queries:,} queries"
    workload = Workload("denoising", size, need, mask.device, math.inf)
    return stock_or_rescue(workload, as_called, rescue, _DONE)


def _in_largest_pieces(
    attempt: Callable[[int], Any], queries: int, one_layer: float, device: torch.device
) -> Any:
    """Whole heads have stock's bits, so their queries are split only if those do not fit."""
    row_bytes = _BYTES_PER_PAIR * queries
    two_heads = Workload(
        "attention", f"two heads of {queries:,} queries", one_layer + queries * row_bytes, device, 0
    )
    return stock_or_rescue(
        two_heads,
        lambda: attempt(queries),
        lambda: run_in_pieces(attempt, queries // 2, row_bytes, device, _FEWEST_QUERIES),
        "split the queries too, which rounds differently",
        is_step=True,
    )


def _kept_weights(layer: Any, width: int) -> int:
    """The bytes for each pair of queries. Autocast keeps the softmax's floats, and a copy."""
    attention: Any = next((x for x in layer.modules() if "head_dim" in vars(x)), None)
    way = getattr(getattr(attention, "config", None), "_attn_implementation", None)
    is_fused = way not in (None, "eager") or _declines_weights(layer.__class__)
    heads = width // attention.head_dim if attention is not None else 8
    return 0 if is_fused else heads * (6 if torch.is_autocast_enabled() else 4)


@functools.lru_cache(maxsize=16)
def _declines_weights(layer: Any) -> bool:
    """Before torch 2.1, masked attention keeps them anyway."""
    declines = any(has_text(x, "need_weights=False") for x in functions_of(layer))
    return declines and torch.__version__ >= "2.1"


def _parts(among: Iterable[Any]) -> list[nn.Module]:
    """The layers, and the heads that are run between them. None is inside another."""
    lists = (x if isinstance(x, nn.ModuleList) else [x] for x in among)
    found = [x for some in lists for x in some if isinstance(x, nn.Module) and [*x.parameters()]]
    inner = {z for x in found for y in x.children() for z in y.modules()}
    return [x for x in found if x not in inner]


@contextlib.contextmanager
def _recomputing(parts: list[nn.Module], queries: int, most: int) -> Iterator[None]:
    if torch.__version__ < "1.13":
        raise Mismatch("recomputing them needs torch 1.13")
    modules = (x for part in parts for x in part.modules())
    if any(x.training and getattr(x, "track_running_stats", False) for x in modules):
        raise Mismatch("the decoder's layers keep statistics, so they cannot run twice")
    own = {layer: vars(layer).get("forward") for layer in parts}
    try:
        for layer in own:
            layer.forward = functools.partial(_recomputed, layer.forward, queries, most)
        yield
    finally:
        for layer, before in own.items():
            vars(layer).pop("forward", None)
            vars(layer).update({"forward": before} if before else {})


def _recomputed(
    layer: Callable[..., Any], queries: int, most: int, /, *args: Any, **kwargs: Any
) -> Any:
    from tritonsafe_plugins.common.detr import attention  # an older torch cannot import it

    # That would run the layer again after the rescue has ended, and find other tensors.
    if any(x.f_globals.get("__name__") == "torch.utils.checkpoint" for x in callers()):
        raise Mismatch("the decoder is already under a checkpoint")

    def run(*_: Tensor) -> Any:
        with attention.InPieces(queries, most):
            return attention.made(layer(*args, **kwargs))

    # It finds the GPU whose random numbers it must repeat among its positional arguments.
    return checkpoint(run, *tensors_in([*args, *kwargs.values()]), use_reentrant=False)

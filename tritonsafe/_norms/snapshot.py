"""A copy of the running statistics, from which they can be put back."""

from __future__ import annotations

import math
import weakref
from typing import Any, Collection, Iterator, NamedTuple

import torch
from torch import Tensor

from tritonsafe._norms import layers


class _Group(NamedTuple):
    """The layers that have one device and dtype."""

    layers: list[weakref.ref[Any]]
    channels: list[int]
    #: Each layer's means and then its variances, of shape [2 * sum(channels)].
    values: Tensor
    #: Each layer's `num_batches_tracked`.
    counts: Tensor


def _buffers(layer: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    """Its means, variances and count, if it tracks them in plain tensors."""
    buffers = getattr(layer, "_buffers", {})
    mean, variance = buffers.get("running_mean"), buffers.get("running_var")
    count = buffers.get("num_batches_tracked")
    if type(mean) is type(variance) is type(count) is Tensor and mean.ndim == 1 + count.ndim == 1:
        return mean, variance, count
    return None


def _copy(members: list[tuple[Any, tuple[Tensor, Tensor, Tensor]]]) -> _Group:
    with torch.no_grad():
        values = torch.cat([x for _, buffers in members for x in buffers[:2]])
        counts = torch.stack([buffers[2] for _, buffers in members])
    references = [weakref.ref(layer) for layer, _ in members]
    return _Group(references, [buffers[0].numel() for _, buffers in members], values, counts)


class Snapshot:
    """Those of every layer that is in training. It is two `cat`s, and keeps no layer alive.

    Values are put back through `.data`, or autograd would refuse any graph that is still to run.
    """

    def __init__(self) -> None:
        found: dict[object, list[Any]] = {}
        for layer in layers.norms_in_training():
            if (buffers := _buffers(layer)) and not buffers[0].is_meta:
                mean, _, count = buffers
                found.setdefault((mean.device, mean.dtype, count.device), []).append(
                    (layer, buffers)
                )
        self._groups = list(map(_copy, found.values()))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def _saved(self) -> Iterator[tuple[Any, tuple[Tensor, ...], tuple[Tensor, ...]]]:
        """Each layer that is still there and of the same size, its buffers, and their copies."""
        for group in self._groups:
            parts = group.values.split([2 * x for x in group.channels])
            for reference, part, count in zip(group.layers, parts, group.counts):
                buffers = _buffers(layer := reference())
                if buffers and 2 * len(buffers[0]) == len(part):
                    yield layer, buffers, (*part.view(2, -1), count)

    def ruined(self) -> list[Any]:
        """The layers whose statistics were finite, and no longer are. It waits for a GPU."""
        if all(x.values.isfinite().all() for x in Snapshot()._groups):
            return []
        return [
            layer
            for layer, buffers, copies in self._saved()
            if _are_finite(copies) and not _are_finite(buffers)
        ]

    def restore(self, chosen: Collection[int] | None = None) -> None:
        """Put back those of every layer, or of the layers whose `id` is chosen."""
        for layer, buffers, copies in self._saved():
            if chosen is None or id(layer) in chosen:
                for buffer, copy in zip(buffers, copies):
                    buffer.data.copy_(copy)

    def restore_bad_values(self) -> list[Tensor]:
        """Put back each value that is not finite, with no sync.

        Returns:
            For each device, whether all were finite, of shape [1].
        """
        outcomes = []
        for group in self._groups:
            buffers = [x.data for y in group.layers for x in (_buffers(y()) or ())[:2]]
            sizes = [size for size in group.channels for _ in range(2)]
            if list(map(len, buffers)) != sizes or buffers[0].device != group.values.device:
                continue
            values = torch.cat(buffers)
            is_finite = values.abs() < math.inf  # `isfinite` takes twice the launches
            kept = torch.where(is_finite, values, group.values).split(sizes)
            getattr(torch, "_foreach_copy_", _copy_each)(buffers, kept)
            outcomes.append(is_finite.all().view(1))
        return outcomes


def _are_finite(buffers: tuple[Tensor, ...]) -> bool:
    return bool(torch.cat(buffers[:2]).isfinite().all())


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)

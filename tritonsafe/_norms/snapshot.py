"""A copy of the running statistics, from which they can be put back."""

from __future__ import annotations

import math
import weakref
from typing import Any, Collection, Iterator, Sequence, Tuple

import torch
from torch import Tensor

from tritonsafe._norms import layers

#: A layer's means and variances, of shape [C], and its `num_batches_tracked`.
Buffers = Tuple[Tensor, Tensor, Tensor]


def _buffers(layer: Any) -> Buffers | None:
    """If it tracks them in plain tensors."""
    buffers: Any = getattr(layer, "_buffers", {})
    mean, variance = buffers.get("running_mean"), buffers.get("running_var")
    count = buffers.get("num_batches_tracked")
    is_plain = type(mean) is type(variance) is type(count) is Tensor
    is_usual = is_plain and mean.ndim == 1 and count.ndim == 0 and not mean.is_meta
    return (mean, variance, count) if is_usual else None


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """With `out`, autocast leaves it alone."""
    return torch.cat(parts, out=parts[0].new_empty(0))  # type: ignore[arg-type]


def _are_finite(buffers: Sequence[Tensor]) -> bool:
    return all(x.isfinite().all() for x in buffers[:2])


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


class _Group:
    """The copy of the layers that have one device and dtype."""

    def __init__(self, members: list[tuple[Any, Buffers]]) -> None:
        self.layers = [weakref.ref(layer) for layer, _ in members]
        parts = [x for _, buffers in members for x in buffers[:2]]
        self.sizes = list(map(Tensor.numel, parts))
        with torch.no_grad():
            #: Each layer's means and then its variances, of shape [sum(sizes)].
            self.values = _joined(parts)
            self.counts = torch.stack([buffers[2] for _, buffers in members])

    def saved(self) -> Iterator[tuple[Any, Buffers, Buffers]]:
        """Each layer that is still there and of the same size, its buffers, and their copies."""
        parts = self.values.split(self.sizes)
        for reference, *copies in zip(self.layers, parts[::2], parts[1::2], self.counts):
            buffers = _buffers(layer := reference())
            if buffers and buffers[0].shape == copies[0].shape:
                yield layer, buffers, tuple(copies)

    def present(self) -> list[Tensor] | None:
        """The buffers that `values` is a copy of, unless some have gone or moved."""
        found = [x.data for y in self.layers for x in (_buffers(y()) or ())[:2]]
        places = {(x.device, x.dtype) for x in found}
        is_same = places == {(self.values.device, self.values.dtype)}
        return found if is_same and list(map(len, found)) == self.sizes else None


class Snapshot:
    """That of the process's norm layers. It is two `cat`s, and keeps no layer alive.

    Values are put back through `.data`, or autograd would refuse any graph that is still to run.

    Args:
        is_whole: whether to copy even the devices and dtypes on which no layer is training.
            Otherwise a layer in eval mode is copied only beside them, as a weight average's is.
    """

    def __init__(self, is_whole: bool = False) -> None:
        found: dict[object, list[tuple[Any, Buffers]]] = {}
        norms = layers.norms()
        for layer in norms:
            if buffers := _buffers(layer):
                mean, _, count = buffers
                found.setdefault((mean.device, mean.dtype, count.device), []).append(
                    (layer, buffers)
                )
        wanted = (x for x in found.values() if is_whole or any(layer.training for layer, _ in x))
        self._groups, self._count = list(map(_Group, wanted)), len(norms)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def ruined(self) -> list[Any]:
        """The layers whose statistics were finite, and no longer are. It waits for a GPU."""
        found = []
        for group in self._groups:
            if not ((present := group.present()) and _are_finite([_joined(present)])):
                bad = (
                    (x, copies) for x, buffers, copies in group.saved() if not _are_finite(buffers)
                )
                found += [layer for layer, copies in bad if _are_finite(copies)]
        return found

    def restore(self, chosen: Collection[int] | None = None) -> None:
        """Put back those of the layers whose `id` is chosen, or else of all that are training."""
        for layer, buffers, copies in (x for group in self._groups for x in group.saved()):
            if layer.training if chosen is None else id(layer) in chosen:
                _copy_each([x.data for x in buffers], copies)

    def keep_finite(self) -> tuple[list[Tensor], bool]:
        """On GPUs, put back each value that is not finite and copy the others, with no sync.

        Returns:
            For each device, whether all were finite, of shape [1]; and whether this copy still has
            every layer.
        """
        outcomes, groups = [], [x for x in self._groups if x.values.is_cuda]
        for group in groups:
            if buffers := group.present():
                values = _joined(buffers)
                is_finite = values.abs() < math.inf  # `isfinite` takes twice the launches
                group.values = torch.where(is_finite, values, group.values)
                copy_all = getattr(torch, "_foreach_copy_", _copy_each)
                copy_all(buffers, group.values.split(group.sizes))
                outcomes.append(is_finite.all().view(1))
        return outcomes, 0 < len(outcomes) == len(groups) and len(layers.norms()) == self._count

"""The weights that a loss trains, found from its graph, so that no optimiser need be known."""

from __future__ import annotations

import itertools
import math
import weakref
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from tritonsafe._dispatch import backward
from tritonsafe_kernels.errors import reraise_interruption

#: A sample of a tensor has at most this many values.
_SAMPLE = 32

#: On a CPU, a larger weight is only sampled. Its layer's bias or norm gets the same NaN.
_LARGEST_READ_WHOLE = 4096

#: No more of a graph is searched. A recurrent model's can be far larger.
_MOST_NODES = 20_000

_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64


def is_readable(tensor: Any) -> bool:
    """Whether it is plain, and on a device where reading it later changes nothing."""
    is_plain = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
    return is_plain and tensor.dtype in _DTYPES and (tensor.is_cuda or tensor.device.type == "cpu")


def sample(tensor: Tensor) -> Tensor | None:
    """A view of some values from all over it, or None if it has no memory at present."""
    size = tensor.numel()
    stride = (size - 1) // _SAMPLE + 1 | 1  # an odd one meets every place in a kernel
    try:
        return tensor.detach().as_strided(((size - 1) // stride + 1,), (stride,)) if size else None
    except RuntimeError as error:  # FSDP frees a weight's storage between uses
        reraise_interruption(error)
        return None


def _is_dense(tensor: Tensor) -> bool:
    """Whether its values fill one run of memory, in any order of the axes."""
    return (
        sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride())) + 1 == tensor.numel()
    )


def _has_storage(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
    return tensor.numel() > 0 and storage.size() > 0


def _weight_of(node: Any) -> Parameter | None:
    found = node.variable if type(node).__name__ == "AccumulateGrad" else None
    is_weight = type(found) is Parameter and is_readable(found) and _is_dense(found)
    return found if is_weight else None


def _first_layers(nodes: Sequence[Any]) -> list[Parameter]:
    """The weights of the forward pass's first op, if torch says which that was."""
    first = min(nodes, key=lambda x: getattr(x, "_sequence_nr", int)(), default=None)
    found = (_weight_of(node) for node, _ in (first.next_functions if first else ()))
    return [x for x in found if x is not None]


class Weights:
    """Weak references to the weights that one backward pass reaches."""

    def __init__(self, roots: Sequence[Any]) -> None:
        nodes = list(itertools.islice(backward.nodes(roots), _MOST_NODES))
        found = [x for x in map(_weight_of, nodes) if x is not None]
        self.references = list(map(weakref.ref, found))
        # NaN in a gradient spreads backwards, so the first layer nearly always gets it.
        first = _first_layers(nodes) or found[-1:]
        self._sentinel = weakref.ref(first[0]) if first else None
        casts = (x for x in nodes if type(x).__name__ == "ToCopyBackward0")
        #: Those of the weights, and those that autocast has made, as far as torch says.
        self.dtypes = {x.dtype for x in found}
        self.dtypes.update(y.dtype for x in casts for y in getattr(x, "_input_metadata", ()))

    def sentinel(self) -> Parameter | None:
        """The one weight that is sampled at every step."""
        return self._sentinel() if self._sentinel else None

    @property
    def are_gone(self) -> bool:
        return self._sentinel is not None and self._sentinel() is None

    def norms(self, device: torch.device) -> tuple[list[weakref.ref[Parameter]], Tensor | None]:
        """Those on `device`, and a number for each that is finite if it is. Nothing waits."""
        references, parts = [], []
        for reference in self.references:
            weight: Any = reference()
            if weight is None or weight.device != device or not _has_storage(weight):
                continue
            is_whole = weight.is_cuda or weight.numel() <= _LARGEST_READ_WHOLE
            if (part := weight if is_whole else sample(weight)) is not None:
                references.append(reference)
                parts.append(part)
        if not parts:
            return [], None
        with torch.no_grad():
            norm_each = getattr(torch, "_foreach_norm", lambda xs: [x.norm() for x in xs])
            return references, torch.stack(norm_each(parts))


def not_finite(references: Sequence[weakref.ref[Parameter]], norms: Sequence[float]) -> set[int]:
    """The `id` of each weight that is not finite. A norm may overflow, so each is read again."""
    if math.isfinite(sum(norms)):
        return set()
    suspects = (reference() for reference, x in zip(references, norms) if not math.isfinite(x))
    alive = (x for x in suspects if x is not None and _has_storage(x))
    return {id(x) for x in alive if not x.detach().isfinite().all()}

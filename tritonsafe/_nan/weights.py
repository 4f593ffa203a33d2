"""The weights that a loss trains, found from its graph, so that no optimiser need be known."""

from __future__ import annotations

import itertools
import math
import weakref
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from tritonsafe._data.samples import is_cpu
from tritonsafe._dispatch import backward
from tritonsafe_kernels.errors import reraise_interruption

#: A sample of a tensor has at most this many values.
_SAMPLE = 32

#: On a CPU a larger weight is only sampled, and in a model of more than a few, only when there is
#: cause. Its layer's bias or norm gets the same NaN.
_LARGEST_READ_WHOLE, _FEW = 4096, 32

#: No more of a graph is searched. A recurrent model's can be far larger.
_MOST_NODES = 20_000

_storage: Any = getattr(Tensor, "untyped_storage", Tensor.storage)

_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64


def is_readable(tensor: Any) -> bool:
    """Whether it is plain, and on a device where reading it later changes nothing."""
    is_plain = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
    return is_plain and tensor.dtype in _DTYPES and (tensor.is_cuda or is_cpu(tensor))


def sample(tensor: Tensor) -> Tensor | None:
    """A view of values from all over a dense tensor, or None if it has no memory at present."""
    last = tensor.numel() - 1
    stride = last // _SAMPLE + 1 | 1  # an odd one meets every place in a kernel
    try:
        plain = tensor.detach() if tensor.requires_grad else tensor
        return plain.as_strided((last // stride + 1,), (stride,))
    except RuntimeError as error:  # FSDP frees a storage between uses
        reraise_interruption(error)
        return None


def _is_dense(tensor: Tensor) -> bool:
    """Whether its values fill one run of memory, in any order of the axes."""
    return (
        sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride())) + 1 == tensor.numel()
    )


def _has_storage(tensor: Tensor) -> bool:
    return bool(_storage(tensor).size() > 0)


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
        self._references = list(map(weakref.ref, found))
        quick = (x for x in found if x.is_cuda or x.numel() <= _LARGEST_READ_WHOLE)
        self._quick = list(map(weakref.ref, quick)) if len(found) > _FEW else self._references
        # NaN in a gradient spreads backwards, so the first layer nearly always gets it.
        first = _first_layers(nodes) or found[-1:]
        self._sentinel = weakref.ref(first[0]) if first else None
        casts = (x for x in nodes if type(x).__name__ == "ToCopyBackward0")
        #: Those of the weights, and those that autocast has made, as far as torch says.
        self.dtypes = {x.dtype for x in found}
        self.dtypes.update(y.dtype for x in casts for y in getattr(x, "_input_metadata", ()))

    def gradient(self) -> Tensor | None:
        """A sample of one weight's, which is read at every step."""
        weight = self._sentinel() if self._sentinel else None
        gradient = None if weight is None else weight.grad
        if type(gradient) is not Tensor or gradient.is_sparse or weight is None:
            return None
        return sample(gradient) if gradient.stride() == weight.stride() else None

    @property
    def are_gone(self) -> bool:
        return self._sentinel is not None and self._sentinel() is None

    def norms(self, is_thorough: bool) -> tuple[list[weakref.ref[Parameter]], Tensor | None]:
        """Those on the first one's device, and a number for each that is finite if it is."""
        references, parts, device = [], [], None
        for reference in self._references if is_thorough else self._quick:
            weight = reference()
            if weight is None or not _has_storage(weight):
                continue
            device = weight.get_device() if device is None else device
            is_whole = device >= 0 or weight.numel() <= _LARGEST_READ_WHOLE
            part = weight if is_whole else sample(weight)
            if part is not None and weight.get_device() == device:
                references.append(reference)
                parts.append(part)
        if not (parts and is_readable(parts[0])):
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

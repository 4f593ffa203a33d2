"""The weights that a loss trains, found from its graph, so that no optimiser need be known."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from tritonsafe._data import fields
from tritonsafe._data.samples import is_cpu
from tritonsafe._data.weak import Weak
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

norm_each: Any = getattr(torch, "_foreach_norm", lambda xs: [x.norm() for x in xs])

_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64


def is_readable(tensor: Any) -> bool:
    """Whether it is plain, and on a device where reading it later changes nothing."""
    is_plain = type(tensor) in (Tensor, Parameter) and fields.is_dense(tensor)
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


def _has_no_gaps(tensor: Tensor) -> bool:
    """Whether its values fill one run of memory, in any order of the axes."""
    return (
        sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride())) + 1 == tensor.numel()
    )


def _has_storage(tensor: Tensor) -> bool:
    return bool(_storage(tensor).size() > 0)


def _weight_of(node: Any) -> Parameter | None:
    found = node.variable if type(node).__name__ == "AccumulateGrad" else None
    is_weight = type(found) is Parameter and is_readable(found) and _has_no_gaps(found)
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
        self.every = list(map(Weak, found))
        quick = (x for x in found if x.is_cuda or x.numel() <= _LARGEST_READ_WHOLE)
        #: Those that an ordinary check reads.
        self.quick = list(map(Weak, quick)) if len(found) > _FEW else self.every
        # NaN in a gradient spreads backwards, so the first layer nearly always gets it.
        first = _first_layers(nodes) or found[-1:]
        #: The one whose gradient is sampled at every step.
        self.sentinel: Callable[[], Any] = Weak(first[0]) if first else lambda: None
        self._gradient_before: tuple[int, int] | None = None
        #: The last of the watch's steps that reached them.
        self.last_used = 0

        casts = [x for x in nodes if type(x).__name__ == "ToCopyBackward0"]
        dtypes = {x.dtype for x in found}
        dtypes.update(y.dtype for x in casts for y in getattr(x, "_input_metadata", ()))
        is_compiled = any("Compiled" in type(x).__name__ for x in nodes)
        is_hidden = is_compiled or not all(hasattr(x, "_input_metadata") for x in casts)
        #: Whether the model runs in float16, or None if the graph does not show it.
        self.is_half = torch.float16 in dtypes or (None if is_hidden else False)

    def _gradient(self) -> Tensor | None:
        weight = self.sentinel()
        return weight.grad if type(weight) is Parameter else None

    def before_backward(self) -> None:
        gradient = self._gradient()
        self._gradient_before = None if gradient is None else (id(gradient), gradient._version)

    def new_gradient(self) -> Tensor | None:
        """The sentinel's, if the pass that has just run has reached it."""
        gradient = self._gradient()
        is_old = gradient is None or (id(gradient), gradient._version) == self._gradient_before
        return None if is_old else gradient


def sample_of_gradient(gradient: Tensor) -> Tensor | None:
    if not is_readable(gradient) or not (gradient.is_contiguous() or _has_no_gaps(gradient)):
        return None
    return sample(gradient)


def norms(references: Iterable[Weak], excused: set[int]) -> tuple[list[Weak], Tensor | None]:
    """Those on the first one's device, and a number for each that is finite if it is."""
    kept, parts, device = [], [], None
    for reference in references:
        weight = reference()
        if type(weight) is not Parameter or id(weight) in excused or not _has_storage(weight):
            continue
        device = weight.get_device() if device is None else device
        is_whole = device >= 0 or weight.numel() <= _LARGEST_READ_WHOLE
        part = weight if is_whole else sample(weight)
        if part is not None and weight.get_device() == device and weight.dtype in _DTYPES:
            kept.append(reference)
            parts.append(part)
    if not (parts and is_readable(parts[0])):
        return [], None
    with torch.no_grad():
        return kept, torch.stack(norm_each(parts))


def not_finite(references: Sequence[Weak], norms: Sequence[float]) -> tuple[set[int], set[int]]:
    """The `id` of each weight that is not finite, and of those with only -inf, as a mask has.

    It waits for a GPU, but only if some norm is not finite.
    """
    suspects = (x() for x, norm in zip(references, norms) if not math.isfinite(norm))
    alive = (x for x in suspects if x is not None and _has_storage(x))
    found = [x for x in alive if not x.detach().isfinite().all()]
    return set(map(id, found)), {id(x) for x in found if (x.detach() < math.inf).all()}

"""Counting what code would cost on a GPU. Its tensors may be on any device.

torch's ops are counted by a model of its CUDA source. Where an op's launches depend on its size,
the model has the fewest. Our kernels' launches, bytes and instructions come from running their PTX.

The model has not been compared with a profiler. tools/gpu/profile_launches.py does that on a GPU.
"""

import contextlib
import dataclasses
import functools
import math
import sys
from unittest import mock

import torch

from support import ptx

_EMPTY = ["empty", "new_empty", "empty_like", "empty_strided"]
_FREE = *_EMPTY, "_unsafe_view", "_local_scalar_dense", "set_"
_SYNCS = "_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"

#: Any other op has one launch. A copy to or from the host counts as one.
_LAUNCHES = {
    "nonzero": 4,
    "masked_select": 5,
    "_unique2": 6,
    "binary_cross_entropy_with_logits": 6,
    "cumsum": 2,
    "cumsum_": 2,
    "sort": 2,
    "topk": 2,
    "equal": 3,
    "_local_scalar_dense": 1,
}

#: With `deterministic=True`, these first fill the memory that they allocate, and the others sort.
_FILLED = (
    *(form.format(x) for x in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")),
    *("arange", "_to_copy", "clone", "repeat", "index_select", "constant_pad_nd", "searchsorted"),
)
_SORTED = ["index_put", "_index_put_impl", "scatter", "scatter_add", "index_copy", "index_add"]
_LAUNCHES_TO_SORT = 5

#: These touch only as much of their first argument as they are told to.
_SPARSE = "index", "index_select", "gather", "index_fill", "searchsorted", *_SORTED


@dataclasses.dataclass
class Costs:
    #: torch's ops that launch something, and those that wait for a result.
    ops: int = 0
    syncs: int = 0
    #: Copies from pageable memory that wait for the device, such as `torch.tensor(..., device=)`.
    uploads: int = 0
    #: With our kernels', and then the same with `deterministic=True`.
    launches: int = 0
    deterministic: int = 0
    #: Read and written by torch's ops, and by our kernels' threads, whose reads mostly hit a cache.
    torch_bytes: int = 0
    kernel_bytes: int = 0
    #: What `cpu` and `tolist` copy to the host.
    host_bytes: int = 0
    #: In PTX instructions.
    longest_warp: int = 0

    def launch(self, count=1, when_deterministic=0):
        self.launches += count
        self.deterministic += count + when_deterministic


def _bytes(x):
    """Each element once, however it is expanded."""
    if isinstance(x, torch.Tensor):
        return x.element_size() * math.prod(n for n, step in zip(x.shape, x.stride()) if step)
    return sum(map(_bytes, x)) if isinstance(x, (list, tuple)) else 0


def _add(costs, op, args, result, number):
    """`number` is the last tensor that was made of Python's numbers."""
    name, returns = op.__name__.split(".")[0], op._schema.returns
    is_view = any(x.alias_info and not x.alias_info.is_write for x in returns)
    is_put = name.rstrip("_") in ("index_put", "_index_put_impl")
    indices = [x for x in args[1] if x is not None] if is_put or name == "index" else []
    masks = sum(x.dtype == torch.bool for x in indices)
    is_fill = is_put and masks == len(indices) == 1 and args[2].numel() == 1
    searches = 0 if is_fill else masks
    uploads = is_put and not is_fill and number is not None and args[2].is_set_to(number)
    uploads += name == "lift_fresh" and result.dim() > 0  # of a list that is an index
    costs.ops += not is_view and name not in _FREE
    costs.syncs += name in _SYNCS or searches > 0
    costs.uploads += uploads
    costs.launch(uploads + searches * _LAUNCHES["nonzero"])
    if is_view or (isinstance(result, torch.Tensor) and not result.numel() and name != "nonzero"):
        return
    sorts = name.rstrip("_") in _SORTED and not is_fill
    extra = _LAUNCHES_TO_SORT if sorts else name in (*_EMPTY, *_FILLED)
    costs.launch(_LAUNCHES.get(name, name not in _FREE), extra)
    if name.rstrip("_") in _SPARSE and not is_fill:
        costs.torch_bytes += 2 * _bytes(args[1:] if name.endswith("_") else result)
    elif name not in _FREE:
        costs.torch_bytes += _bytes((args[name.startswith("new_") or "_like" in name :], result))


def _is_within(functions):
    frame = sys._getframe(1)
    while frame and frame.f_code.co_name not in (*functions, "_call_impl"):
        frame = frame.f_back
    return frame and frame.f_code.co_name in functions


def _one_hot(labels, num_classes):
    """On a GPU it does not look at the labels' range."""
    return labels.new_zeros((*labels.shape, num_classes)).scatter_(-1, labels[..., None], 1)


@contextlib.contextmanager
def counting(largest=None, within=()):
    """Yields the `Costs`.

    If `within` names functions, only their work is counted, without that of the losses they call.
    A result of more than `largest` bytes raises CUDA's out-of-memory error.
    """
    from torch.utils._python_dispatch import TorchDispatchMode  # an old torch has none

    from tritonsafe._dispatch import modes
    from tritonsafe_plugins.common import rounding

    costs, is_copying, numbers = Costs(), [], [None]

    def account():
        return Costs() if is_copying or (within and not _is_within(within)) else costs

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunction():  # the simulated GPU has checked the caller
                result = op(*args, **kwargs or {})
                _add(account(), op, args, result, numbers[0])
            if op.__name__.startswith("lift_fresh"):
                numbers[0] = result
            is_new = not any(x.alias_info for x in op._schema.returns)
            if largest and is_new and _bytes(result) > largest:
                raise RuntimeError(
                    "CUDA out of memory. Tried to allocate more than the test allows"
                )
            return result

    def copying(stock, /, *args, **kwargs):
        """What torch does for a copy is not counted again."""
        is_copying.append(True)
        try:
            return stock(*args, **kwargs)
        finally:
            is_copying.pop()

    def to_host(stock):
        @functools.wraps(stock)
        def method(*args, **kwargs):
            account().syncs += 1
            account().host_bytes += _bytes(args[0])
            account().launch()
            return copying(stock, *args, **kwargs)

        return method

    def from_host(stock, is_method):
        @functools.wraps(stock)
        def make(*args, **kwargs):
            """tritonsafe makes its tables with `device="cpu"`, and sends them without waiting."""
            if is_method or "device" in kwargs:
                account().uploads += type(kwargs.get("device")) is not str
                account().launch(1, 1)
            return copying(stock, *args, **kwargs)

        return make

    def execute(gpu, *args, stock=ptx.Gpu.execute):
        stock(gpu, *args)
        launch = gpu.launches[-1]
        costs.launch()
        costs.kernel_bytes += launch.read + launch.written
        costs.longest_warp = max(costs.longest_warp, int(launch.instructions.max()))

    patches = [
        *((torch.Tensor, name, to_host(getattr(torch.Tensor, name))) for name in ("cpu", "tolist")),
        (torch, "tensor", from_host(torch.tensor, False)),
        (torch.Tensor, "new_tensor", from_host(torch.Tensor.new_tensor, True)),
        (torch.nn.functional, "one_hot", _one_hot),
        (ptx.Gpu, "execute", execute),
        (modes, "_dispatch_modes", lambda: 0),  # or tritonsafe would leave its fast paths
    ]
    if (
        not torch.cuda.is_available()
    ):  # a GPU would not have the ops that allow for a CPU's rounding
        patches.append((rounding, "is_on_a_cpu", lambda x: False))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(Count())
        yield costs

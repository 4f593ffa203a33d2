"""Taking tritonsafe's GPU branches on a CPU, and counting what they would cost on a GPU."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch


class _Cuda(str):
    """To torch this names the CPU."""

    type, index = "cuda", 0

    def __str__(self):
        return "cuda:0"


DEVICE = _Cuda("cpu")


@contextlib.contextmanager
def pretending(capability=(9, 0), kernels=True):
    """Within this, tritonsafe's code sees every CPU tensor as on a GPU. Other code is not fooled.

    Kernels also need `ptx.simulating`. Without `kernels`, Triton seems not to be installed.
    """
    from tritonsafe._dispatch import availability

    stock = torch.Tensor.device

    def device(x):
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("tritonsafe")
        return DEVICE if is_ours and stock.__get__(x).type == "cpu" else stock.__get__(x)

    patches = [
        mock.patch.object(torch.Tensor, "device", property(device)),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        mock.patch.object(torch.cuda, "synchronize", lambda device: None),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: capability),
        mock.patch.object(availability, "is_interpreted", lambda: False),
    ]
    if not kernels:
        patches.append(
            mock.patch.object(availability, "import_problem", lambda oldest: "no Triton")
        )
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        stack.callback(availability._gpu_problem.cache_clear)
        yield


_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "_local_scalar_dense")
_SYNCS = ("_local_scalar_dense", "nonzero", "masked_select", "equal")


def _searches_a_mask(name, args):
    if name not in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return False
    indices = [index for index in args[1] if index is not None]
    is_fill = name != "index" and len(indices) == 1 and args[2].numel() == 1
    return not is_fill and any(index.dtype == torch.bool for index in indices)


@contextlib.contextmanager
def counting(largest=None):
    """Yields the number of `ops` that would launch something, and of host `syncs`.

    A result of more than `largest` bytes raises CUDA's out-of-memory error.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    from tritonsafe._dispatch import modes
    from tritonsafe_plugins._families import rounding

    counts = SimpleNamespace(ops=0, syncs=0)

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name, returns = op.__name__.split(".")[0], op._schema.returns
            is_view = any(x.alias_info and not x.alias_info.is_write for x in returns)
            counts.ops += not is_view and name not in _FREE
            counts.syncs += name in _SYNCS or _searches_a_mask(name, args)
            result = op(*args, **kwargs or {})
            is_new = isinstance(result, torch.Tensor) and not any(x.alias_info for x in returns)
            if largest and is_new and result.numel() * result.element_size() > largest:
                raise RuntimeError(
                    "CUDA out of memory. Tried to allocate more than the test allows"
                )
            return result

    def to_host(stock):
        def method(*args, **kwargs):
            counts.syncs += 1
            return stock(*args, **kwargs)

        return method

    with contextlib.ExitStack() as stack:
        for name in ("cpu", "tolist"):
            stack.enter_context(
                mock.patch.object(torch.Tensor, name, to_host(getattr(torch.Tensor, name)))
            )
        # On a GPU an element's bits do not depend on its place. Here they may then be an ulp out.
        stack.enter_context(mock.patch.object(rounding, "_is_on_a_cpu", lambda x: False))
        # tritonsafe would leave its fast paths under a dispatch mode.
        stack.enter_context(mock.patch.object(modes, "_dispatch_modes", lambda: 0))
        stack.enter_context(Count())
        yield counts

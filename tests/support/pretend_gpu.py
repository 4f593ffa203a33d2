"""Taking tritonsafe's GPU branches on a CPU."""

import contextlib
import sys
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

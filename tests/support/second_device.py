"""A second device whose tensors hold real values, for machines with no GPU.

`meta` and fake tensors raise no device errors, so they prove nothing. Here `cpu[elsewhere]` raises
torch's own error from torch 2.10, where a backend can be written in Python. Before that, tensors
claim the `lazy` device, and the error is an imitation with the text that users report.

The tensors have no `__torch_function__`, so Python-level code sees what it would see of a CUDA one.
"""

import torch
from torch.utils._pytree import tree_flatten, tree_map

from support.features import TORCH

aten = torch.ops.aten

IS_NATIVE = TORCH >= (2, 10)
if IS_NATIVE:
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("sim")
    # It is now torch's accelerator, whose random state `opcheck` saves and restores.
    torch.sim.get_rng_state, torch.sim.set_rng_state = torch.get_rng_state, torch.set_rng_state
    torch.sim.get_amp_supported_dtype = lambda: [torch.bfloat16]  # checkpoints ask
DEVICE = torch.device("sim" if IS_NATIVE else "lazy", 0)

#: `nonzero` and mask indexing fail from this many elements, as they did in older CUDA builds.
nonzero_limit = 2**31 - 1


def _is_foreign(index, x):
    return index is not None and index.device.type != "cpu" and index.device != x.device


def _without_lists(key):
    if not isinstance(key, tuple):
        return key
    return tuple(torch.tensor(part) if isinstance(part, list) else part for part in key)


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=DEVICE, **layout
        )
        self.host = host
        return self

    def __repr__(self):
        return f"Elsewhere({self.host})"

    def tolist(self):
        return self.host.tolist()

    if not IS_NATIVE:
        # torch 2.1 would make a list or a number into one of these where it forbids subclasses.

        def __getitem__(self, key):
            return super().__getitem__(_without_lists(key))

        def __setitem__(self, key, value):
            if isinstance(value, (int, float)):  # it stays on the CPU for CUDA too
                value = torch.tensor(value, dtype=self.dtype)
            super().__setitem__(_without_lists(key), value)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.__name__.split(".")[0].strip("_")
        tensors = [x for x in tree_flatten((args, kwargs))[0] if isinstance(x, torch.Tensor)]
        masks = [args[0]] if name == "nonzero" else []
        if name == "masked_select":
            masks = [torch.empty(()).expand(torch.broadcast_shapes(args[0].shape, args[1].shape))]
        if name in ("index", "index_put", "index_put_impl"):
            masks = [x for x in args[1] if x is not None and x.dtype == torch.bool]
            if any(_is_foreign(index, args[0]) for index in args[1]):
                _raise_for_foreign_index(args[0], args[1])
            tensors = [args[0], *args[2:3]]
        if name != "copy" and any(x.device != DEVICE and x.dim() for x in tensors):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two ({name})"
            )
        if any(mask.numel() >= nonzero_limit for mask in masks):
            raise RuntimeError(
                "nonzero is not supported for tensors with more than INT_MAX elements"
            )

        stays = torch.device(kwargs.get("device") or DEVICE).type != "cpu"
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        hosts, kwargs = tree_map(lambda x: x.host if isinstance(x, cls) else x, (args, kwargs))
        result = op(*hosts, **kwargs)
        if hosts and result is hosts[0]:
            return args[0]
        return tree_map(lambda x: cls(x) if stays and isinstance(x, torch.Tensor) else x, result)


def _raise_for_foreign_index(x, indices):
    if IS_NATIVE:
        with torch._C._DisableTorchDispatch():
            aten.index.Tensor.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), x, indices)
    raise RuntimeError(
        f"indices should be either on cpu or on the same device as the indexed tensor ({x.device})"
    )


def _on_host(op):
    return lambda *args, device=None, pin_memory=None, **kwargs: Elsewhere(op(*args, **kwargs))


def _copy(source, target, non_blocking=False):
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


_library = torch.library.Library("aten", "IMPL", "PrivateUse1" if IS_NATIVE else "Lazy")
_library.impl("_copy_from", _copy)
for _name in (
    *("empty.memory_format", "empty_strided.default"),
    *("arange.default", "arange.start", "arange.start_step"),
):
    _packet, _overload = _name.split(".")
    _library.impl(
        _name.replace(".default", ""), _on_host(getattr(getattr(aten, _packet), _overload))
    )


def move(x):
    """`x` on a GPU if there is one, and otherwise on the simulated device."""
    return x.cuda() if torch.cuda.is_available() else Elsewhere(x.detach().clone())

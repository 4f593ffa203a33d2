"""The simulated GPU as Python sees it: a tensor's device, moving it, and the errors of mixing."""

import contextlib
import os
import sys
import warnings
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from support import cuda_semantics
from support.processes import TESTS
from support.simulated_gpu.memory import tensors_in

#: These read only the shape or the values of their other tensors, or are checked elsewhere.
_MAY_MIX = {
    *("copy_", "__set__", "__setstate__", "backward", "grad", "tensor_split"),
    *("view_as", "expand_as", "reshape_as", "broadcast_tensors", "is_set_to", "is_same_size"),
    *("result_type", "_has_compatible_shallow_copy_type", "new_tensor", "tensor"),
}
#: Elsewhere a number in a tensor with no axis may be on the host.
_TAKE_NO_HOST_NUMBER = {"stack", "cat", "equal"}

_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}

#: These wait for the GPU, as does indexing with a mask.
_SYNCS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "masked_select", "equal", "unique"),
}

_TESTS = f"{TESTS}{os.sep}"
_NOT_CALLERS = ("support.simulated_gpu", "support.gpu_costs", "support.cuda_semantics")


def _is_called_by_a_test():
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(_NOT_CALLERS):
        frame = frame.f_back
    return (
        frame.f_code.co_filename.startswith(_TESTS) and "stand_in" not in frame.f_code.co_filename
    )


def _name_of(place):
    return "cpu" if place is None else f"cuda:{place}"


class Functions(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self.machine, self.memory = machine, machine.memory
        self.handlers = {
            "__get__": self._attribute,
            "cpu": lambda _, x, **options: self._move(x, None, **options),
            "cuda": self._cuda,
            "to": self._to,
            "type": self._type,
            "type_as": lambda _, x, other: self._move(x, self.memory.place_of(other), other.dtype),
            "__deepcopy__": self._deep_copy,
            "get_device": self._get_device,
            "pin_memory": self._pin_memory,
            "is_pinned": lambda _, x, device=None: self.memory.is_pinned(x),
            "numpy": self._numpy,
            "__array__": self._numpy,
            "as_tensor": self._as_tensor,
            "asarray": self._as_tensor,
            "device": lambda function, *args, **kwargs: function(*args, **kwargs),
            "_parse_to": lambda function, *args, **kwargs: function(*args, **kwargs),
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        handler = self.handlers.get(getattr(function, "__name__", ""), self._compute)
        return handler(function, *args, **kwargs or {})

    def _attribute(self, getter, x):
        name, place = getattr(getter.__self__, "__name__", ""), None
        if name in ("device", "is_cuda", "is_cpu", "grad"):
            place = self.memory.place_of(x)
        if place is None:
            return getter(x)
        if name == "grad":  # which autograd may have copied where no op shows it
            return None if getter(x) is None else self.memory.put(getter(x), place)
        return {"device": torch.device("cuda", place), "is_cuda": True, "is_cpu": False}[name]

    def _deep_copy(self, function, x, memo):
        """It copies the storage, with no op that would show where that is."""
        return self._made_at(self.memory.place_of(x), function, (x, memo), {})

    def _get_device(self, _, x):
        place = self.memory.place_of(x)
        return -1 if place is None else place

    def _move(self, x, place, dtype=None, copy=False, non_blocking=False, memory_format=None):
        layout = {"memory_format": memory_format} if memory_format else {}
        source = self.memory.place_of(x)
        if source == place:
            with self._running_at(place):
                return x.to(dtype or x.dtype, copy=copy, **layout)
        if not non_blocking:
            self._note_sync()
        with torch._C._DisableTorchDispatch():
            return self.memory.put(x.to(dtype or x.dtype, copy=True, **layout), place)

    def _cuda(self, _, x, device=None, non_blocking=False, **layout):
        return self._move(x, self.machine.place_named(device), non_blocking=non_blocking, **layout)

    def _to(self, function, x, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            return self._move(x, self.memory.place_of(args[0]), args[0].dtype, copy)
        if args and type(args[0]) is int:
            args = (torch.device("cuda", args[0]), *args[1:])
        if type(kwargs.get("device")) is int:
            kwargs["device"] = torch.device("cuda", kwargs["device"])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if x.is_meta or (device is not None and device.type not in ("cpu", "cuda")):
            return function(x, *args, copy=copy, **kwargs)
        place = self.memory.place_of(x) if device is None else self.machine.place_named(device)
        return self._move(x, place, dtype, copy, non_blocking, layout)

    def _type(self, function, x, dtype=None, **options):
        """Its names for types, such as "torch.cuda.FloatTensor", include the kind of device."""
        place = self.memory.place_of(x)
        if dtype is None:
            return function(x) if place is None else function(x).replace(".", ".cuda.", 1)
        if isinstance(dtype, torch.dtype):
            return self._move(x, place, dtype)
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        place = (self.machine.current if place is None else place) if ".cuda" in name else None
        return self._move(function(x, name.replace(".cuda", ""), **options), place)

    def _pin_memory(self, _, x, device=None):
        if self.memory.place_of(x) is not None:
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        with torch._C._DisableTorchDispatch():
            return x if self.memory.is_pinned(x) else self.memory.pin(x.clone())

    def _numpy(self, function, x, *args, **kwargs):
        if (place := self.memory.place_of(x)) is not None and not kwargs.get("force"):
            raise TypeError(
                f"can't convert cuda:{place} device type tensor to numpy. Use Tensor.cpu() to copy "
                "the tensor to host memory first."
            )
        with torch._C._DisableTorchDispatch():
            return function(x, *args, **kwargs)

    def _as_tensor(self, function, data, dtype=None, device=None):
        """It would share the memory of its input."""
        x = data if isinstance(data, Tensor) else function(data, dtype=dtype)
        if device is not None:
            return self._move(x, self.machine.place_named(device), dtype)
        return self._move(x, self.memory.place_of(x) if x is data else self._default_place(), dtype)

    def _default_place(self):
        is_input = self.machine.holds_inputs and _is_called_by_a_test()
        return self.machine.current if is_input else None

    def _compute(self, function, /, *args, **kwargs):
        name = getattr(function, "__name__", "")
        inputs = list(tensors_in((*args, *kwargs.values())))
        places = [self.memory.place_of(x) for x in inputs]
        is_pinned = kwargs.get("pin_memory") and kwargs.pop("pin_memory")
        if kwargs.get("device") is not None:
            return self._create(function, args, kwargs, is_pinned)
        if is_pinned:
            return self.memory.pin(function(*args, **kwargs))
        if not inputs or name == "tensor":
            return self._made_at(self._default_place(), function, args, kwargs)
        if all(place is None for place in places):
            with self._running_at(None):
                return function(*args, **kwargs)

        if name in _INDEXING:
            self._check_indexing(name, *args)
            place = places[0]
        else:
            place = next(place for place in places if place is not None)
            if name not in _MAY_MIX:
                self._check_together(name, inputs, places, place)
        if name in _SYNCS:
            self._note_sync()
        if name in ("new", "new_tensor") or place is None:
            return self._made_at(places[0], function, args, kwargs)
        with self._running_at(place):
            if torch.is_autocast_enabled():
                return cuda_semantics.autocast_call(function, args, kwargs)
            return function(*args, **kwargs)

    def _create(self, function, args, kwargs, is_pinned):
        """For a call that names a device."""
        device = kwargs["device"]
        if type(device) is not int and torch.device(device).type not in ("cpu", "cuda"):
            return function(*args, **kwargs)
        place, kwargs = self.machine.place_named(device), {**kwargs, "device": "cpu"}
        if place is not None and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if place is None or list(tensors_in(args)):
            result = self._made_at(place, function, args, kwargs)
            return self.memory.pin(result) if is_pinned else result
        with self._running_at(place):
            return self.memory.put(function(*args, **kwargs), place)

    def _made_at(self, place, function, args, kwargs):
        """Calls it as on the host, and then moves the result."""
        with self._running_at(None):
            result = function(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if self.memory.place_of(result) is None:
            return self.memory.put(result, place)
        return self._move(result, place, non_blocking=True)

    def _check_together(self, name, inputs, places, place):
        for x, other in zip(inputs, places):
            is_number = other is None and x.dim() == 0 and name not in _TAKE_NO_HOST_NUMBER
            is_left_out = name == "cat" and x.shape == (0,)
            if other != place and not (is_number or is_left_out):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {_name_of(place)} and {_name_of(other)}! (in {name})"
                )

    def _check_indexing(self, name, x, key, value=None, *_):
        place = self.memory.place_of(x)
        indices = [i for i in tensors_in([key]) if i.dim() or i.dtype == torch.bool]
        if any(self.memory.place_of(index) not in (None, place) for index in indices):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({_name_of(place)})"
            )
        if indices and isinstance(value, Tensor):  # a slice is copied into, from anywhere
            self._check_together(name, [value], [self.memory.place_of(value)], place)
        if name == "__getitem__" and any(index.dtype == torch.bool for index in indices):
            self._note_sync()

    def _note_sync(self):
        message = "called a synchronizing CUDA operation"
        if self.machine.sync_debug_mode == "error":
            raise RuntimeError(message)
        if self.machine.sync_debug_mode == "warn":
            warnings.warn(message, stacklevel=2)

    @contextlib.contextmanager
    def _running_at(self, place):
        before, self.machine.running_at = self.machine.running_at, place
        try:
            yield
        finally:
            self.machine.running_at = before


class _Engine:
    """Autograd's. A mode is off within a function that it handles, such as `Tensor.backward`."""

    def __init__(self, machine, engine):
        self.machine, self.engine = machine, engine

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def run_backward(self, *args, **kwargs):
        with Functions(self.machine):
            return self.engine.run_backward(*args, **kwargs)


def patches(machine):
    """For what no mode is told of."""
    from tritonsafe_kernels import memory

    class Torch:
        def __getattr__(self, name):
            return getattr(torch, name)

        def UntypedStorage(self, size, device):
            storage = torch.UntypedStorage(size)
            if (place := machine.place_named(device)) is not None:
                machine.memory.put_storage(storage, place)
            return storage

    def saved_metadata(x):
        """A checkpoint reads it within one of torch's functions, where `x.device` is the CPU."""
        return {"shape": x.shape, "dtype": x.dtype, "place": machine.memory.place_of(x)}

    variable = torch.autograd.Variable
    engine = _Engine(machine, variable._execution_engine)
    return [
        mock.patch.object(variable, "_execution_engine", engine),
        mock.patch.object(memory, "torch", Torch()),
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=saved_metadata),
    ]

"""The simulated GPUs' state, and the functions of `torch.cuda` that read and change it."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

from support.simulated_gpu.memory import TOTAL_BYTES, Memory

NAME = "Simulated GPU"


class Machine:
    def __init__(self, gpu, count, holds_inputs):
        self.memory = Memory(count)
        self.generators = [torch.Generator().manual_seed(index + 1) for index in range(count)]
        self.capability = divmod(int(gpu[3:]), 10)
        self.holds_inputs = holds_inputs
        #: The current GPU, and the place of the torch function that is running.
        self.current, self.running_at = 0, None
        #: As given to `set_sync_debug_mode`.
        self.sync_debug_mode = "default"
        #: The `ptx.Gpu` that runs the kernels, if there is Triton.
        self.ptx = None

    def place_named(self, device):
        """Of anything that torch takes as a device. None is the current GPU."""
        if device is None:
            return self.current
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
        if device.type != "cuda":
            return None
        if (device.index or 0) >= len(self.generators):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.current if device.index is None else device.index


class _Cuda:
    """Each public method takes the place of the function of that name in `torch.cuda`."""

    def __init__(self, machine):
        self._machine = machine

    def _usage(self, device):
        return self._machine.memory.usage(self._machine.place_named(device))

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def is_bf16_supported(self, including_emulation=True):
        return True

    def is_current_stream_capturing(self):
        return False

    def device_count(self):
        return len(self._machine.generators)

    def current_device(self):
        return self._machine.current

    def set_device(self, device):
        self._machine.current = self._machine.place_named(device)

    def get_device_name(self, device=None):
        return NAME

    def get_device_capability(self, device=None):
        return self._machine.capability

    def get_device_properties(self, device=None):
        major, minor = self._machine.capability
        sizes = {"total_memory": TOTAL_BYTES, "L2_cache_size": 2**12, "multi_processor_count": 132}
        return SimpleNamespace(name=NAME, major=major, minor=minor, **sizes)

    def synchronize(self, device=None):
        self._machine.place_named(device)

    def set_sync_debug_mode(self, debug_mode):
        self._machine.sync_debug_mode = debug_mode

    def empty_cache(self):
        pass

    def mem_get_info(self, device=None):
        usage = self._usage(device)
        return max(0, usage.available - usage.allocated), TOTAL_BYTES

    def memory_stats_as_nested_dict(self, device=None):
        usage = self._usage(device)
        used = {"all": {"current": usage.allocated, "peak": usage.peak or usage.allocated}}
        return {"allocated_bytes": used, "reserved_bytes": used}

    def reset_peak_memory_stats(self, device=None):
        usage = self._usage(device)
        usage.peak = usage.allocated

    def get_per_process_memory_fraction(self, device=None):
        return self._usage(device).share

    def set_per_process_memory_fraction(self, fraction, device=None):
        if not (isinstance(fraction, float) and 0 <= fraction <= 1):
            raise ValueError(f"Invalid fraction value: {fraction!r}")
        self._usage(device).share = fraction

    def get_rng_state(self, device="cuda"):
        return self._machine.generators[self._machine.place_named(device)].get_state()

    def set_rng_state(self, new_state, device="cuda"):
        self._machine.generators[self._machine.place_named(device)].set_state(new_state)

    def manual_seed(self, seed):
        self._machine.generators[self._machine.current].manual_seed(int(seed) + 1)

    def manual_seed_all(self, seed):
        for generator in self._machine.generators:
            generator.manual_seed(int(seed) + 1)  # or it would repeat the host's numbers


def patches(machine):
    class Device(contextlib.AbstractContextManager):
        """`torch.cuda.device`, which torch also gives to `isinstance`."""

        def __init__(self, device):
            self.idx = machine.place_named(device)

        def __enter__(self):
            self.before = machine.current
            machine.current = self.before if self.idx is None else self.idx

        def __exit__(self, *_):
            machine.current = self.before

    class Event:
        """Work is done at once here, but its caller must not count on that."""

        def record(self):
            self.queries = 0

        def query(self):
            self.queries += 1
            return self.queries > 2

    cuda = _Cuda(machine)
    own = {name: _as_function(getattr(cuda, name)) for name in dir(cuda) if name[0] != "_"}
    found = [
        mock.patch.multiple(torch.cuda, create=True, device=Device, _lazy_init=lambda: None, **own),
        mock.patch.object(torch.cuda, "Event", Event),
        mock.patch.object(torch.cuda, "default_generators", tuple(machine.generators)),
        # `memory_allocated` and its kin are made of this.
        mock.patch.object(
            torch.cuda.memory, "memory_stats_as_nested_dict", own["memory_stats_as_nested_dict"]
        ),
    ]
    if hasattr(torch, "accelerator"):
        # It names the GPU, but says that it is not available to callers that would need a driver.
        named = {"is_available": lambda: False, "current_accelerator": _current_accelerator}
        found.append(mock.patch.multiple(torch.accelerator, **named))
    return found


def _current_accelerator(check_available=False):
    return None if check_available else torch.device("cuda")


def _as_function(method):
    """Importing `torch._dynamo` lists torch's functions, and wants each to be one."""
    return lambda *args, **kwargs: method(*args, **kwargs)

"""The simulated GPU as torch's dispatcher sees it, which includes the backward pass."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support import cuda_semantics
from support.simulated_gpu.memory import tensors_in


class Ops(TorchDispatchMode):
    """An op runs where its inputs are. One that has none runs where its Python function does."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first op would import it, and Triton with it

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, memory = kwargs or {}, self.machine.memory
        with torch._C.DisableTorchFunction():
            inputs = list(tensors_in((*args, *kwargs.values())))
            places = (place for place in map(memory.place_of, inputs) if place is not None)
            place = next(places, None if inputs else self.machine.running_at)
            if place is None:
                return op(*args, **kwargs)
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            with self._generator_of(place) if is_random else contextlib.nullcontext():
                result = cuda_semantics.run(op, args, kwargs)
            for x in tensors_in([result]):
                if not any(x is given for given in inputs):  # as when it copies into the host's
                    memory.put(x, place)
            return result

    @contextlib.contextmanager
    def _generator_of(self, place):
        host, own = torch.default_generator, self.machine.generators[place]
        held = host.get_state()
        host.set_state(own.get_state())
        try:
            yield
        finally:
            own.set_state(host.get_state())
            host.set_state(held)

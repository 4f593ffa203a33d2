"""Triton's interpreter with the checks that it lacks.

On its own it reads and writes out of bounds in silence, and fills masked loads with zeros.
"""

import contextlib
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter


class KernelFault(BaseException):
    """Not an Exception, so that the product cannot catch it and fall back."""


class Trace:
    def __init__(self):
        self.launches = 0
        self.bytes_stored = 0
        self.bytes_loaded = 0
        self.spans = set()  # of each tensor whose address has been taken for this launch
        self.stores = []  # (program, addresses)

    def active(self, pointers, mask, verb):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        inside = np.zeros(addresses.shape, bool)
        for low, high in self.spans:
            inside |= (addresses >= low) & (addresses < high)
        if not inside.all():
            raise KernelFault(f"{verb} out of bounds in program {_program()}")
        return addresses

    def end_launch(self):
        stores, self.stores, self.spans = self.stores, [], set()
        self.launches += 1
        by_program = {}
        for program, addresses in stores:
            by_program.setdefault(program, []).append(addresses)
        owned = [np.unique(np.concatenate(parts)) for parts in by_program.values()]
        if owned and len(np.unique(np.concatenate(owned))) < sum(map(len, owned)):
            raise KernelFault("two programs store to one address")


def _program():
    return interpreter.interpreter_builder.grid_idx[0]


def _dtype(pointers):
    return np.dtype(interpreter._get_np_dtype(pointers.get_element_ty()))


@contextlib.contextmanager
def checked(programs=None):
    """Check bounds, races and alignment hints, and poison masked loads.

    `programs(count)` picks the programs to run, which makes offsets past 2^32 quick to reach. Then
    `torch.empty` gives zeros, as the programs left out would have written for an input of zeros.
    """
    trace, builder = Trace(), interpreter.InterpreterBuilder
    stock_load, stock_store = builder.create_masked_load, builder.create_masked_store
    stock_atomic, stock_launch = builder.create_atomic_rmw, interpreter.GridExecutor.__call__
    stock_address, stock_hint = torch.Tensor.data_ptr, interpreter.TensorHandle.set_attr
    stock_empty = torch.empty

    def address(x):
        start = stock_address(x)
        if x.numel():
            last = sum((size - 1) * step for size, step in zip(x.shape, x.stride()))
            trace.spans.add((start, start + (last + 1) * x.element_size()))
        return start

    def load(self, pointers, mask, other, *rest):
        dtype = _dtype(pointers)
        trace.bytes_loaded += trace.active(pointers, mask, "load").size * dtype.itemsize
        if other is None:
            poison = np.full(pointers.data.shape, np.nan if dtype.kind == "f" else 0x5A, dtype)
            other = interpreter.TensorHandle(poison, pointers.get_element_ty())
        return stock_load(self, pointers, mask, other, *rest)

    def store(self, pointers, value, mask, *rest):
        addresses = trace.active(pointers, mask, "store")
        trace.bytes_stored += addresses.size * _dtype(pointers).itemsize
        trace.stores.append((_program(), addresses))
        return stock_store(self, pointers, value, mask, *rest)

    def atomic(self, op, pointers, value, mask, *rest):
        trace.active(pointers, mask, "atomic")
        return stock_atomic(self, op, pointers, value, mask, *rest)

    def hint(self, name, values):
        if name == "tt.divisibility" and (self.data % values[0]).any():
            raise KernelFault(f"a value is not the multiple of {values[0]} that it is said to be")
        stock_hint(self, name, values)

    def launch(self, *args, **kwargs):
        with contextlib.ExitStack() as stack:
            if programs is not None:
                chosen = sorted(set(programs(self.grid[0])))
                self.grid = (len(chosen),)

                def choose(builder, x, y, z):
                    builder.grid_idx = (chosen[x], y, z)

                stack.enter_context(mock.patch.object(builder, "set_grid_idx", choose))
            with np.errstate(all="ignore"):
                stock_launch(self, *args, **kwargs)
        trace.end_launch()

    def empty(*args, **kwargs):
        x = stock_empty(*args, **kwargs)
        # Larger ones are fresh pages, which read as zeros and cost nothing until they are written.
        return x.zero_() if x.numel() * x.element_size() <= 2**27 else x

    patches = [
        (builder, "create_masked_load", load),
        (builder, "create_masked_store", store),
        (builder, "create_atomic_rmw", atomic),
        (interpreter.TensorHandle, "set_attr", hint),
        (interpreter.GridExecutor, "__call__", launch),
        (torch.Tensor, "data_ptr", address),
        *[(torch, "empty", empty)] * (programs is not None),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield trace

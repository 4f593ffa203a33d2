"""Triton's interpreter with the checks that it lacks.

On its own it reads and writes out of bounds in silence, and fills masked loads with zeros.
"""

import contextlib
from unittest import mock

import numpy as np
from triton.runtime import interpreter

from support.faults import KernelFault, addresses_taken


class Trace:
    def __init__(self):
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
        stores, self.stores = self.stores, []
        self.spans.clear()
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
def checked():
    """Check bounds, races and alignment hints, and poison masked loads."""
    trace, builder = Trace(), interpreter.InterpreterBuilder
    stock_load, stock_store = builder.create_masked_load, builder.create_masked_store
    stock_atomic, stock_launch = builder.create_atomic_rmw, interpreter.GridExecutor.__call__
    stock_hint, stock_patch = interpreter.TensorHandle.set_attr, interpreter._patch_builtin
    patched = set()

    def load(self, pointers, mask, other, *rest):
        dtype = _dtype(pointers)
        trace.active(pointers, mask, "load")
        if other is None:
            poison = np.full(pointers.data.shape, np.nan if dtype.kind == "f" else 0x5A, dtype)
            other = interpreter.TensorHandle(poison, pointers.get_element_ty())
        return stock_load(self, pointers, mask, other, *rest)

    def store(self, pointers, value, mask, *rest):
        addresses = trace.active(pointers, mask, "store")
        trace.stores.append((_program(), addresses))
        return stock_store(self, pointers, value, mask, *rest)

    def atomic(self, op, pointers, value, mask, *rest):
        trace.active(pointers, mask, "atomic")
        return stock_atomic(self, op, pointers, value, mask, *rest)

    def hint(self, name, values):
        if name == "tt.divisibility" and (self.data % values[0]).any():
            raise KernelFault(f"a value is not the multiple of {values[0]} that it is said to be")
        stock_hint(self, name, values)

    def patch_once(namespace, *rest):
        """Each call of a device function searches for builtins to replace, which is half of the
        interpreter's time. After a launch's first search there are none."""
        if namespace not in patched:
            patched.add(namespace)
            stock_patch(namespace, *rest)

    def launch(self, *args, **kwargs):
        patched.clear()
        with np.errstate(all="ignore"):
            stock_launch(self, *args, **kwargs)
        trace.end_launch()

    patches = [
        (builder, "create_masked_load", load),
        (builder, "create_masked_store", store),
        (builder, "create_atomic_rmw", atomic),
        (interpreter.TensorHandle, "set_attr", hint),
        (interpreter, "_patch_builtin", patch_once),
        (interpreter.GridExecutor, "__call__", launch),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        trace.spans = stack.enter_context(addresses_taken())
        yield

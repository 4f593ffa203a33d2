"""What the checked ways of running a kernel raise, and the memory that they let it reach."""

import contextlib
from unittest import mock

import torch


class KernelFault(BaseException):
    """The kernel did something that is an error, or undefined, on a GPU.

    Not an Exception, so that the product cannot catch it and fall back.
    """


class Unsupported(KernelFault):
    """The PTX holds something that is not modelled exactly."""


@contextlib.contextmanager
def addresses_taken():
    """Yields a set that gains the `(start, end)` of each tensor whose `data_ptr` is asked for.

    Those are what a launch may reach: its arguments, and the tensors in a table of pointers.
    """
    spans, stock = set(), torch.Tensor.data_ptr

    def data_ptr(x):
        start = stock(x)
        if x.numel():
            last = sum((size - 1) * step for size, step in zip(x.shape, x.stride()))
            spans.add((start, start + (last + 1) * x.element_size()))
        return start

    with mock.patch.object(torch.Tensor, "data_ptr", data_ptr):
        yield spans

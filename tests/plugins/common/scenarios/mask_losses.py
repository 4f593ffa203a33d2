"""What the mask losses share. A loss is a function, with the inputs to differentiate it by."""

import contextlib
import gc
import weakref

import torch

from plugins.common.scenarios.helpers import attempt
from support import gpu_costs, memory

#: Freed tensors go back to the system, so a cap means the same whatever ran before it. Huge pages
#: spare most of the page faults.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": 2**20,
    "MALLOC_TRIM_THRESHOLD_": 2**23,
    "THP_MEM_ALLOC_ENABLE": 1,
}


def step(function, inputs, scale=1.0, between=contextlib.nullcontext):
    loss = function(*inputs)
    with between():
        return [loss.detach(), *torch.autograd.grad(loss * scale, inputs)]


def summary(results):
    """Enough of each gradient to compare, and small enough to pickle."""
    return [x.flatten()[:: 1 + x.numel() // 50_000] for x in results]


def is_watched(loss):
    return type(loss.grad_fn).__name__ == "_WatchedBackward"


def every_use(function, inputs):
    """What a program may do with a loss that fits."""
    loss = function(*inputs)
    found = {"is watched": is_watched(loss)}
    loss *= 3
    found["kept"] = torch.autograd.grad(loss, inputs[0], retain_graph=True)
    found["again"] = torch.autograd.grad(loss, inputs)
    try:
        loss.backward()
    except RuntimeError as error:
        found["freed"] = "a second time" in str(error)
    with torch.autocast("cpu", torch.bfloat16):
        loss = function(*(x.bfloat16() for x in inputs))
    found["autocast"] = loss.detach(), *torch.autograd.grad(loss, inputs)
    found["frozen"] = step(lambda x: function(inputs[0].detach(), x), inputs[1:])
    (first,) = torch.autograd.grad(function(*inputs), inputs[1], create_graph=True)
    found["second derivative"] = torch.autograd.grad(first.square().sum(), inputs[0])
    loss = function(*inputs)
    (first,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
    found["gradient penalty"] = torch.autograd.grad(loss + first.square().sum(), inputs)
    # With torch 2.1, stock RTMDet-Ins cannot be transformed either.
    found["torch.func"] = attempt(torch.func.grad(function), *(x.detach() for x in inputs))
    with torch.inference_mode():
        found["validation"] = function(*inputs).item()
    return found


def holds_its_input(function, inputs):
    """Whether the loss does so after its backward pass. Trainers keep it until the next one."""
    features = inputs[0] * 1
    storage = weakref.ref(features.untyped_storage())
    gc.disable()
    try:
        loss = function(features, inputs[1])
        del features
        loss.backward()
        return storage() is not None
    finally:
        gc.enable()


def costs(function, inputs, largest=None):
    """Ops and host syncs, forward and backward."""
    with gpu_costs.counting(largest) as counts:
        results = step(function, inputs)
    return counts.ops, counts.syncs, summary(results)


def cap(size):
    return lambda: memory.address_space_limit(int(size))


def assert_close(found, expected, message="", tolerance=2e-5):
    """Lists of tensors, each to within a share of its largest value."""
    assert len(found) == len(expected), message
    for left, right in zip(found, expected):
        assert left.shape == right.shape, message
        error, most = (left - right).abs().max(), right.abs().max()
        assert error <= tolerance * most, f"{error} in {most} {message}"


def assert_rescued(run, reference, case, tolerance=2e-5):
    """`run` is a stock and a patched run of `case`, and `reference` a stock outcome with room."""
    stock, patched = (some[case] for some in run)
    assert "can't allocate memory" in stock.error or "out of memory" in stock.error, stock.trace
    assert patched.error is None, patched.trace
    assert patched.ran["repaired mask_loss"] and patched.random == reference.random
    assert_close(patched.value, reference.value, case, tolerance)

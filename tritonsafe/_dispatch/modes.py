"""The circumstances in which an op is called."""

from __future__ import annotations

import sys
import threading
import traceback
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor

from tritonsafe._reporting import log

F = TypeVar("F")

HAS_CUSTOM_OPS = hasattr(getattr(torch, "library", None), "custom_op")

#: Before torch 2.3 there was one for CUDA alone.
GRAD_SCALER: Any = getattr(getattr(torch, "amp", None), "GradScaler", torch.cuda.amp.GradScaler)


def _never(*_: object) -> bool:
    return False


def _first_available(*paths: str) -> Callable[..., bool]:
    """The first of these functions that this version of torch has."""
    for path in paths:
        found: Any = torch
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is not None:
            return found  # type: ignore[no-any-return]
    return _never


#: True only in code that `torch.compile` is tracing, and quick.
is_dynamo_tracing = _first_available("compiler.is_dynamo_compiling", "_utils.is_compiling")

_is_compiling = _first_available("compiler.is_compiling", "_utils.is_compiling")
_is_exporting = _first_available("compiler.is_exporting")
_is_stream_capturing = _first_available("cuda.is_current_stream_capturing")
is_tracing = _first_available("jit.is_tracing")
_has_tracer = _first_available("_C._is_tracing", "jit.is_tracing")  # quicker, but a graph break
_is_transformed = _first_available("_C._functorch.is_functorch_wrapped_tensor")
_dispatch_modes = _first_available("_C._len_torch_dispatch_stack")
#: It returns None if `torch.compile` is not watching this thread. An older torch does not say.
_frame_callback = _first_available("_C._dynamo.eval_frame.get_eval_frame_callback")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NOT_ARITHMETIC = {"__new__", "__init__", "__repr__", "__deepcopy__", "__dict__", "__weakref__"}


def is_recording_cuda_graph() -> bool:
    return not is_dynamo_tracing() and torch.cuda.is_initialized() and _is_stream_capturing()


def _is_fx_tracing() -> bool:
    """`torch.fx` and `make_fx` wrap this method while they trace. Their flags differ by version."""
    code = getattr(torch.nn.Module.__call__, "__code__", None)
    return code is not None and code.co_name == "module_call_wrapper"


def is_capturing() -> bool:
    """Whether torch is recording a graph of any kind.

    A traced graph would silently lack a kernel's launch. A CUDA graph allows no host sync, and
    would replay the upload of a table from memory that has been freed.
    """
    return _is_compiling() or _has_tracer() or _is_fx_tracing() or is_recording_cuda_graph()


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


_call_outside_dynamo = None


def _hide_from_dynamo() -> None:
    global _call_outside_dynamo
    disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
    if _call_outside_dynamo is None and disable is not None:
        _call_outside_dynamo = disable(_call)


def call_outside_graph(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` as it is written. If `torch.compile` is tracing, that breaks its graph.

    When `torch.compile` gives up on a frame, it still tries each function that the frame calls.
    """
    if _call_outside_dynamo is None:
        _hide_from_dynamo()
    if not is_dynamo_tracing() and _frame_callback() is None:  # hiding takes some microseconds
        return function(*args)
    return (_call_outside_dynamo or _call)(function, *args)


def never_compile(function: Any) -> None:
    """`torch.compile` passes over its frame, though not over the functions that it calls."""
    getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", id)(function.__code__)


def _run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def how_to_run(name: str, can_trace: bool) -> str:
    """How the memory-saving code `name` is to run: "eager", "traced", or not at all, "stock".

    Under `torch.compile` it is traced if it `can_trace` and there are custom ops to trace it to.
    Failing that it goes through `call_outside_graph`, where a break in the graph is allowed.
    """
    if is_dynamo_tracing():
        return _how_to_run_under_dynamo(name, can_trace)
    return "stock" if is_capturing() else "eager"


def _dynamo_tracer() -> Any:
    """What is tracing the outermost frame. torch keeps it private, and 2.1 only on the stack."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((x for x in callers if type(x).__name__ == "InstructionTranslator"), None)


@_run_while_tracing
def _how_to_run_under_dynamo(name: str, can_trace: bool) -> str:
    tracer = _dynamo_tracer()
    may_break = not (
        getattr(tracer, "one_graph", True) or getattr(tracer, "error_on_graph_break", False)
    )
    if getattr(tracer, "export", False) or _is_exporting():  # it must load without tritonsafe
        return "stock"
    if can_trace and HAS_CUSTOM_OPS:
        return "traced"
    if may_break:
        _hide_from_dynamo()
        return "eager"
    log.warn_once(
        ("fullgraph", name),
        f"{name} is not protected here, and may run out of memory: it needs a break in the graph, "
        "which torch.compile(fullgraph=True) does not allow",
    )
    return "stock"


def is_plain(x: Tensor) -> bool:
    """Whether `x` is ordinary memory, which may be read without going through torch."""
    return (
        type(x) in _PLAIN_TYPES
        and x.layout is torch.strided
        and not (x.is_quantized or x.is_meta or _is_transformed(x) or _dispatch_modes())
    )


def is_intercepted() -> bool:
    """Whether a dispatch mode, such as a counter of operations, sees each op."""
    return bool(_dispatch_modes())


def has_plain_arithmetic(x: Tensor) -> bool:
    """Whether `x` computes as a plain tensor does. torchvision's classes only label results."""
    if type(x) in _PLAIN_TYPES:
        return True
    own = [kind for kind in type(x).__mro__ if kind not in torch.nn.Parameter.__mro__]
    return all(
        kind.__module__.startswith("torchvision.") or not _overrides_ops(kind) for kind in own
    )


def _overrides_ops(kind: type) -> bool:
    members = (name for name, member in vars(kind).items() if hasattr(member, "__get__"))
    return any(hasattr(Tensor, name) for name in set(members) - _NOT_ARITHMETIC)


def without_subclass(x: Tensor) -> Tensor:
    """`x` as a plain tensor, if its class changes none of its arithmetic."""
    return x.as_subclass(Tensor) if type(x) is not Tensor and has_plain_arithmetic(x) else x


class Depth(threading.local):
    """A context, and how many times this thread is inside it."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


#: For ops that run on a framework's behalf. There, a `TRITONSAFE_BACKEND` that cannot run gives way
#: to torch, where a direct call raises.
called_by_framework = Depth()

"""What an exception says about the code that met it. It does not import torch."""

from __future__ import annotations

import contextlib
import dis
import inspect
import signal
import sys
import traceback
from types import FrameType
from typing import Any, Iterator

_NO_MEMORY = (
    "out of memory",
    "can't allocate memory",  # the CPU's allocator
    "not enough memory",  # the same, on Windows
    "cannot allocate",
    "bad_alloc",
    "_status_alloc_failed",  # cuBLAS, cuDNN and their kin
    "out_of_device_memory",  # Intel's GPUs
    "nvml_success == r internal assert failed",  # MIG and Jetson, while torch words its error
    "invalid buffer size",  # Apple's GPUs
)

#: These instructions let go of a value when all is well.
_DROPPING = {
    *("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR", "RETURN_VALUE", "RETURN_CONST"),
    *("STORE_FAST", "STORE_NAME", "DELETE_FAST", "DELETE_NAME"),
}


class CompilerCrash(RuntimeError):
    """Triton's compiler would end this process, so no kernel may be launched on that GPU."""


def is_out_of_memory(error: BaseException) -> bool:
    """Old torch has no exception type for this, and most allocators still have none."""
    is_worded_so = isinstance(error, RuntimeError) and (
        type(error).__name__ == "OutOfMemoryError"
        or any(phrase in str(error).lower() for phrase in _NO_MEMORY)
    )
    is_opencvs = type(error).__module__ == "cv2" and "Insufficient memory" in str(error)
    is_so = is_worded_so or is_opencvs or isinstance(error, MemoryError)
    return is_so and not _interruption_in(error)


def reraise_interruption(error: BaseException) -> None:
    """Call this first wherever an error is not passed on.

    A signal handler or another thread can raise at any line, as for a timeout or a DataLoader
    worker that was killed. That is meant for the caller, and is no fault of the running code.
    """
    if found := _interruption_in(error):
        raise found


def is_interruption(error: BaseException) -> bool:
    return _interruption_in(error) is not None


@contextlib.contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, except that an interruption passes."""
    try:
        yield
    except kinds as error:
        reraise_interruption(error)


def is_from_raise(error: BaseException) -> bool:
    """Whether a `raise` or `assert` statement made it."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    instruction: int = last.tb_frame.f_code.co_code[last.tb_lasti]
    return dis.opname[instruction] == "RAISE_VARARGS"


def may_be_failing(frame: FrameType) -> bool:
    """For a finalizer, which cannot see a rising error: whether its caller may be meeting one."""
    frames = (x for x, _ in traceback.walk_stack(frame))
    at = next(x for x in frames if not x.f_code.co_flags & inspect.CO_GENERATOR)
    is_handling = sys.exc_info()[1] is not None
    return is_handling or dis.opname[at.f_code.co_code[at.f_lasti]] not in _DROPPING


def frames_of(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _interruption_in(error: BaseException) -> BaseException | None:
    frames = frames_of(error)
    if not frames:
        return None
    # Another thread can send only a class, so its error has no message.
    is_bare = not (error.args or isinstance(error, (MemoryError, StopIteration)))
    if (is_bare and not is_from_raise(error)) or _has_signal_handler(frames):
        return error
    # Triton's compiler wraps whatever it meets. An error from before this call does not count.
    inner = error.__context__
    was_caught_here = inner is not None and any(x in frames for x in frames_of(inner)[:1])
    return _interruption_in(inner) if inner is not None and was_caught_here else None


def _has_signal_handler(frames: list[FrameType]) -> bool:
    """It may have deleted its arguments, or have uninstalled itself, so there are two signs."""
    if len(frames) < 2:
        return False
    installed = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(
        frame.f_code in installed or _is_given_a_signal(frame, caller)
        for caller, frame in zip(frames, frames[1:])
    )


def _is_given_a_signal(frame: FrameType, caller: FrameType) -> bool:
    """Python passes a handler the signal's number, and the frame that it interrupts."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # it is no function
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    given = [*map(values.get, names), *(more if type(more) is tuple else ())]
    # Before Python 3.13 this is a copy, which would keep a failed call's tensors from being freed.
    if type(values) is dict:
        values.clear()
    return any(type(x) is int and y is caller for x, y in zip(given, given[1:]))

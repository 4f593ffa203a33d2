"""Choosing among the implementations of an op, and keeping faulty ones out."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor

from tritonsafe import _settings
from tritonsafe._dispatch import availability
from tritonsafe._dispatch.implementations import Arguments, Implementation, Kernel
from tritonsafe._dispatch.modes import (
    call_outside_graph,
    called_by_framework,
    is_plain,
    is_recording_cuda_graph,
)
from tritonsafe._dispatch.verification import difference, verify
from tritonsafe._errors import Mismatch, RequestedError, add_note, summary
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import CompilerCrash, is_out_of_memory, reraise_interruption
from tritonsafe_kernels.layout import empty_with_same_layout

#: After one of these, every later op on the GPU raises it too.
_GPU_FAULTS = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "launch failure",
)


class _Faulty(Exception):
    """An implementation has failed its check."""


class Declined(Mismatch):
    """An op that is not public does not take this call, which its caller makes in another way."""


def resolve_backend(backend: str | None) -> str:
    if backend is None:
        return _settings.current.backend
    if backend not in _settings.BACKENDS:
        raise ValueError(f"backend must be None, 'auto', 'triton' or 'torch', got {backend!r}")
    return backend


def _tensors(args: Arguments) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, (list, tuple)):
            yield from _tensors(arg)


def _disable_kernels(device: torch.device, crash: CompilerCrash) -> str:
    availability.compiler_crashes[device] = reason = str(crash)
    log.warn_once(
        ("compiler", device),
        f"torch's ops take the place of every kernel on {device}, because {reason}",
    )
    return reason


class Case(NamedTuple):
    """A call of a public op, and the torch code that it stands for."""

    name: str
    #: It takes the keyword `backend`.
    ours: Callable[..., Any]
    stock: Callable[[], Any]


class Op:
    """All that the registry, `status`, the self-test and the tests know about an op.

    Args:
        reference: pure torch. It takes every input, and is what `others` are compared with.
        samples: for a device, small arguments, made without random numbers, on which to compare
            those that are not a `Kernel`.
        cases: for a device, and whether it is quick enough for large input, the self-test's cases.
        in_place: whether the op writes to its first argument.
        is_public: whether users may call it, and register implementations of it.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        *others: Implementation,
        samples: Callable[[torch.device], Iterable[Arguments]],
        cases: Callable[[torch.device, bool], Iterable[Case]],
        in_place: bool = False,
        is_public: bool = True,
    ) -> None:
        self.name, self.samples, self.cases, self.in_place = name, samples, cases, in_place
        self.reference = Implementation("torch", "torch", 0, reference)
        self.others = sorted(others, key=lambda other: -other.priority)
        self.is_public, self.is_extended = is_public, False
        self.oldest_triton = min(other.oldest_triton for other in others)

    def add(self, new: Implementation) -> None:
        new.is_registered = self.is_extended = True
        kept = [other for other in self.others if other.name != new.name]
        self.others = sorted([new, *kept], key=lambda other: -other.priority)

    def allows_shortcut(self, backend: str | None) -> bool:
        """Whether small input may go straight to torch."""
        wanted = _settings.current.backend if backend is None else resolve_backend(backend)
        return wanted != "triton" and not self.is_extended

    def __call__(self, backend: str | None, device: torch.device, *args: Any) -> Any:
        return call_outside_graph(self._dispatch, backend, device, args)

    def _dispatch(self, backend: str | None, device: torch.device, args: Arguments) -> Any:
        wanted = resolve_backend(backend)
        if device.type == "cuda" and is_recording_cuda_graph():
            return self._run_reference(args)
        reasons = []
        for candidate in self.others:
            if wanted not in ("auto", candidate.backend):
                continue
            if wanted != "triton" and not self._is_worthwhile(candidate, device, args):
                continue
            try:
                reason = self._why_it_cannot_run(candidate, device, args)
                if reason is None:
                    return self._run(candidate, device, args)
            except (RequestedError, Declined):
                raise
            except CompilerCrash as crash:
                reason = _disable_kernels(device, crash)
            except _Faulty as fault:
                reason = self._disable(candidate, device, str(fault))
            except Exception as error:
                reraise_interruption(error)
                reason = summary(error)
                if not is_out_of_memory(error):
                    self._raise_if_reference_fails(candidate, device, args)
                    self._disable(candidate, device, f"it failed with {reason}")
                elif wanted == "triton":
                    raise
            reasons.append(reason)

        if wanted == "triton":
            self._refuse(backend, "; ".join(reasons))
            return self._dispatch("torch", device, args)
        return self._run_reference(args)

    def _run_reference(self, args: Arguments) -> Any:
        self.reference.calls += 1
        return self.reference.function(*args)

    def _raise_if_reference_fails(
        self, failed: Implementation, device: torch.device, args: Arguments
    ) -> None:
        """If the reference raises too, the input is at fault, or the GPU is lost to the process."""
        try:
            self._wait_for_reference(device, args)
        except RuntimeError as error:
            has_run = failed.backend == "triton" and failed.calls > 0
            if has_run and any(sign in str(error) for sign in _GPU_FAULTS):
                add_note(
                    error,
                    f"the GPU reported this while {self.name}/{failed.name} was running, though an "
                    "earlier op may have caused it. CUDA_LAUNCH_BLOCKING=1 shows which, and "
                    "TRITONSAFE_BACKEND=torch avoids the kernels.",
                )
            raise

    def is_accelerated(self, device: torch.device) -> bool:
        """Whether a kernel or a registered implementation may take calls on `device`."""
        wanted = _settings.current.backend
        return any(
            wanted in ("auto", other.backend) and not other.problem(device)
            for other in self.others
            if isinstance(other, Kernel) or other.is_registered
        )

    def require(self, backend: str | None, device: torch.device) -> None:
        """For a call with nothing to compute, a backend that cannot run is still an error."""
        if resolve_backend(backend) != "triton":
            return
        if reason := availability.problem(device, self.oldest_triton):
            self._refuse(backend, reason)

    def _refuse(self, backend: str | None, reason: str) -> None:
        message = f"{self.name} cannot run on the triton backend: {reason}"
        if not self.is_public:
            raise Declined(message)
        if backend is not None or not called_by_framework.depth:
            raise RuntimeError(message)
        log.warn_once(("backend", self.name), f"{message}. Using torch.")

    def _is_worthwhile(
        self, candidate: Implementation, device: torch.device, args: Arguments
    ) -> bool:
        if candidate.backend == "triton" and (
            device.type != "cuda" or availability.is_interpreted()
        ):
            return False
        return candidate.is_worthwhile(*args)

    def _why_it_cannot_run(
        self, candidate: Implementation, device: torch.device, args: Arguments
    ) -> str | None:
        if reason := candidate.problem(device):
            return reason
        if not all(map(is_plain, _tensors(args))):
            return "it takes plain dense tensors only, outside torch.func and dispatch modes"
        if reason := candidate.refuses(*args):
            return reason
        if not isinstance(candidate, Kernel) and device not in candidate.faults:
            samples = [args for args in self.samples(device) if not candidate.refuses(*args)]
            for sample in samples or [args]:
                self.check(candidate, device, sample)
            candidate.faults[device] = None
        return None

    def check(self, candidate: Implementation, device: torch.device, args: Arguments) -> None:
        """Raise `_Faulty` unless `candidate` gives the reference's result for `args`.

        The reference goes first, and is waited for, so that a fault after it is the candidate's.
        """
        with torch.no_grad():
            expected = self._wait_for_reference(device, args)
            try:
                found = difference(candidate.function(*self._with_own_output(args)), expected)
            except Exception as error:
                reraise_interruption(error)
                if is_out_of_memory(error) or isinstance(error, CompilerCrash):
                    raise
                raise _Faulty(f"it failed with {summary(error)}") from error
        if found:
            raise _Faulty(f"it disagrees with torch: {found}")

    def _wait_for_reference(self, device: torch.device, args: Arguments) -> Any:
        result = self.reference.function(*self._with_own_output(args))
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return result

    def _with_own_output(self, args: Arguments) -> Arguments:
        if not self.in_place:
            return args
        x = args[0].detach()
        return (x.clone() if 0 in x.stride() else empty_with_same_layout(x).copy_(x), *args[1:])

    def _run(self, candidate: Implementation, device: torch.device, args: Arguments) -> Any:
        before = self._with_own_output(args) if _settings.current.verify else args
        result = candidate.run(device, args, lambda test: self.check(candidate, device, test))
        candidate.calls += 1
        verify(f"{self.name}/{candidate.name}", result, lambda: self.reference.function(*before))
        return result

    def _disable(self, candidate: Implementation, device: torch.device, reason: str) -> str:
        candidate.faults[device] = fault = f"disabled because {reason}"
        log.warn_once(
            (candidate, device),
            f"{self.name}/{candidate.name} is disabled on {device} because {reason}",
        )
        return fault

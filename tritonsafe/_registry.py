"""Choosing among the implementations of an op, and keeping faulty ones out."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe import _log, _settings, _triton
from tritonsafe._errors import RequestedError, summary
from tritonsafe._modes import eagerly, hosted, is_plain
from tritonsafe._verify import difference, verify
from tritonsafe_kernels.memory import is_out_of_memory

Arguments = Sequence[Any]


@dataclasses.dataclass(eq=False)
class Implementation:
    name: str
    backend: str
    priority: int
    function: Callable[..., Any]
    #: Why it cannot compute these arguments, if it cannot.
    refuses: Callable[..., str | None] = lambda *args: None
    #: Whether it is the quicker choice for them. Not asked of a forced Triton backend.
    is_worthwhile: Callable[..., bool] = lambda *args: True
    #: For each device that it was checked on: why it is disabled there, or None.
    faults: dict[torch.device, str | None] = dataclasses.field(default_factory=dict)
    calls: int = 0

    def problem(self, device: torch.device) -> str | None:
        return (_triton.problem(device) if self.backend == "triton" else None) or self.faults.get(
            device
        )


def with_scratch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Pass the bound on temporary memory as a last argument."""
    return lambda *args: function(*args, _settings.current.scratch)


def resolve(backend: str | None) -> str:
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


class Op:
    """One row of the registry.

    `reference` is pure torch, takes every input, and is what the others are compared with.
    `samples(device)` gives small arguments for that comparison, made without random numbers.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        samples: Callable[[torch.device], Iterable[Arguments]],
        *others: Implementation,
        in_place: bool = False,
    ) -> None:
        self.name, self.samples, self.in_place = name, samples, in_place
        self.reference = Implementation("torch", "torch", 0, reference)
        self.others = sorted(others, key=lambda other: -other.priority)
        self.is_extended = False

    def add(self, new: Implementation) -> None:
        kept = [other for other in self.others if other.name != new.name]
        self.others = sorted([new, *kept], key=lambda other: -other.priority)
        self.is_extended = True

    def allows_shortcut(self, backend: str | None) -> bool:
        """Whether small input may go straight to torch."""
        wanted = _settings.current.backend if backend is None else resolve(backend)
        return wanted != "triton" and not self.is_extended

    def __call__(self, backend: str | None, device: torch.device, *args: Any) -> Any:
        return eagerly(self._dispatch, backend, device, args)

    def _dispatch(self, backend: str | None, device: torch.device, args: Arguments) -> Any:
        wanted = resolve(backend)
        reasons = []
        for candidate in self.others:
            if wanted not in ("auto", candidate.backend):
                continue
            if wanted != "triton" and not self._is_worthwhile(candidate, device, args):
                continue
            try:
                reason = self._obstacle(candidate, device, args)
                if reason is None:
                    return self._run(candidate, args)
            except RequestedError:
                raise
            except Exception as error:
                reason = summary(error)
                if not is_out_of_memory(error):
                    # If the reference raises too, the input is at fault and that is the error.
                    self.reference.function(*self._disposable(args))
                    self._disable(candidate, device, f"it failed with {reason}")
                elif wanted == "triton":
                    raise
            reasons.append(reason)

        if wanted == "triton":
            self._refuse(backend, "; ".join(reasons))
            return self._dispatch("torch", device, args)
        self.reference.calls += 1
        return self.reference.function(*args)

    def require(self, backend: str | None, device: torch.device) -> None:
        """For a call with nothing to compute, a backend that cannot run is still an error."""
        if resolve(backend) == "triton" and (reason := _triton.problem(device)):
            self._refuse(backend, reason)

    def _refuse(self, backend: str | None, reason: str) -> None:
        message = f"{self.name} cannot run on the triton backend: {reason}"
        if backend is not None or not hosted.depth:
            raise RuntimeError(message)
        _log.warn_once(("backend", self.name), f"{message}. Using torch.")

    def _is_worthwhile(
        self, candidate: Implementation, device: torch.device, args: Arguments
    ) -> bool:
        if candidate.backend == "triton" and (device.type != "cuda" or _triton.is_interpreted()):
            return False
        return candidate.is_worthwhile(*args)

    def _obstacle(
        self, candidate: Implementation, device: torch.device, args: Arguments
    ) -> str | None:
        if reason := candidate.problem(device):
            return reason
        if not all(map(is_plain, _tensors(args))):
            return "it takes plain dense tensors only, outside torch.func and dispatch modes"
        if reason := candidate.refuses(*args):
            return reason
        if device not in candidate.faults:
            samples = [args for args in self.samples(device) if not candidate.refuses(*args)]
            for sample in samples or [args]:
                if found := self.compare(candidate, sample):
                    self._disable(candidate, device, f"it disagrees with torch: {found}")
                    break
            candidate.faults.setdefault(device, None)
        return candidate.faults[device]

    def compare(self, candidate: Implementation, args: Arguments) -> str | None:
        """How `candidate` differs from the reference on `args`, or None."""
        with torch.no_grad():
            actual = candidate.function(*self._disposable(args))
            return difference(actual, self.reference.function(*self._disposable(args)))

    def _disposable(self, args: Arguments) -> Arguments:
        return (args[0].detach().clone(), *args[1:]) if self.in_place else args

    def _run(self, candidate: Implementation, args: Arguments) -> Any:
        before = self._disposable(args) if _settings.current.verify else args
        result = candidate.function(*args)
        candidate.calls += 1
        verify(f"{self.name}/{candidate.name}", result, lambda: self.reference.function(*before))
        return result

    def _disable(self, candidate: Implementation, device: torch.device, reason: str) -> None:
        candidate.faults[device] = f"disabled because {reason}"
        _log.warn_once(
            (candidate, device),
            f"{self.name}/{candidate.name} is disabled on {device} because {reason}",
        )

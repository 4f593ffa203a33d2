"""The ways of computing an op that the registry chooses among."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import sys
import threading
from typing import Any, Callable, ClassVar, Iterable, Sequence

import torch

from tritonsafe import _settings
from tritonsafe._dispatch import availability
from tritonsafe_kernels.launching import Variant, watched_by

Arguments = Sequence[Any]

#: Raises unless the implementation gives the reference's result for these arguments.
Check = Callable[[Arguments], None]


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
    oldest_triton: availability.Version = availability.OLDEST
    is_registered: bool = False

    def problem(self, device: torch.device) -> str | None:
        if self.backend == "triton" and (
            reason := availability.problem(device, self.oldest_triton)
        ):
            return reason
        return self.faults.get(device)

    def run(self, device: torch.device, args: Arguments, check: Check) -> Any:
        return self.function(*args)


@dataclasses.dataclass(eq=False)
class Kernel(Implementation):
    """One of our own. Each variant that Triton compiles is checked when a call first needs it."""

    #: For a call's arguments, others that need the same variants and make a better test of them.
    #: With none, the call's own arguments are the test, which that once takes the reference's time
    #: and room for a second result.
    check_inputs: Callable[..., Iterable[Arguments]] = lambda *args: ()
    checked: dict[torch.device, set[Variant]] = dataclasses.field(default_factory=dict)
    #: How often any kernel has been compiled and checked. A call that does so cannot be timed.
    first_uses: ClassVar[int] = 0

    def run(self, device: torch.device, args: Arguments, check: Check) -> Any:
        checked = self.checked.setdefault(device, set())

        def require_checked(variant: Variant) -> None:
            if variant not in checked:
                raise _Unchecked

        for tests in (self.check_inputs(*args), [args]):
            with contextlib.suppress(_Unchecked), watched_by(require_checked):
                return self.function(*args)
            Kernel.first_uses += 1
            used: set[Variant] = set()
            with watched_by(used.add), _own_random_numbers:
                for test in tests:
                    check(test)
            checked |= used
        return self.function(*args)


def kernel(function: Callable[..., Any], **fields: Any) -> Kernel:
    return Kernel("triton", "triton", 20, function, **fields)


class _TritonsRandom(threading.local):
    """Triton 2 names its cache files with Python's `random`, which data augmentation draws from.

    This stands in for that module there. Setting the generator back would disturb other threads.
    """

    randint = staticmethod(random.randint)

    def __enter__(self) -> None:
        cache: Any = sys.modules.get("triton.runtime.cache")
        if getattr(cache, "random", None) is random:
            cache.random = self
        vars(self)["randint"] = random.SystemRandom().randint

    def __exit__(self, *_: object) -> None:
        vars(self).clear()


_own_random_numbers = _TritonsRandom()


class _Unchecked(Exception):
    """A variant of a kernel was about to run for the first time."""


def with_scratch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Pass the bound on temporary memory as a last argument."""
    return lambda *args: function(*args, _settings.current.scratch)

"""`Substitute`: the runner as one class, for plugins outside this project."""

from __future__ import annotations

import abc
import copy
import functools
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Callable, ClassVar, Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tritonsafe._code import fingerprint
from tritonsafe._dispatch.memory import fits
from tritonsafe._errors import Mismatch
from tritonsafe._patches.fallback import tensors_in
from tritonsafe._patches.pieces.chunking import run_in_pieces, scratch_bytes
from tritonsafe._patches.runner.call import Call, device_of, stock_on_piece
from tritonsafe._patches.runner.probing import comparing
from tritonsafe._patches.runner.recognizer import Recognizer, Traits
from tritonsafe._patches.runner.running import Example, Runner

#: `in_pieces` is tried again with less scratch memory, down to this share of it.
_LEAST_SCRATCH = 1 / 64


class Substitute(abc.ABC):
    """Our code in the place of a framework's. Subclass it, and call an instance from a patch.

    The fast tier runs `ours` where the installed code is `known` and the probes agree. Any other
    code runs as stock while it fits. The rescue tier takes over when it does not: with `ours` if
    the probes agree, or else with `in_pieces` if they agree with that.

    A subclass must supply `op`, `stock`, `ours`, `stock_bytes`, `code` and `probes`, and `known` if
    it is to have a fast tier. Methods that have `*args` take the arguments of the call, and may not
    change them, so that another method can take over. The call's device is that of its first
    tensor, which may be in a `SimpleNamespace`. With no tensor it is the CPU.

    Attributes:
        op: what the log calls a rescue.
        known: for each name in `code`, and each global that those functions read: its fingerprints
            between spaces, or None if it plays no part in the result.
        least_bytes: a call for which `stock_bytes` is less goes straight to the stock code.
        has_trials: set it to let trials on the user's device choose between `ours` and `stock`.
        probe_device: set it to "cpu" if `probes` makes its tensors on `self.probe_device`. They are
            then run on each GPU too, which rounds and breaks ties in its own way. Where they
            disagree, `ours` is only a rescue.
        tolerance: set it if the result is one tensor that equals stock's only up to rounding. There
            is then no fast tier, and `code` may be empty. The probes compare gradients too, and
            allow an error of this share of the largest value.
    """

    op: ClassVar[str]
    known: ClassVar[Mapping[str, str | None]] = {}
    least_bytes: float = 0
    has_trials = False
    probe_device: torch.device | str | None = None
    tolerance: float = 0

    def __call__(self, *args: Any, as_called: Callable[[], Any] | None = None) -> Any:
        """The result. `as_called` makes the caller's own call, if `stock` only imitates it."""
        runner, call = example_of(self, args)
        return runner.run(call, as_called, arguments=args)

    @abc.abstractmethod
    def stock(self, *args: Any, **_: Any) -> Any:
        """The result from the installed code."""

    @abc.abstractmethod
    def ours(self, *args: Any, **_: Any) -> Any:
        """The same result. It may raise `Mismatch` for arguments that it does not take."""

    @abc.abstractmethod
    def stock_bytes(self, *args: Any, **_: Any) -> float:
        """About the stock code's peak memory, or `math.inf` if it would fail with any amount."""

    @abc.abstractmethod
    def code(self) -> Mapping[str, Any]:
        """The installed functions and methods that `ours` stands for, by their names in `known`.

        The helper functions and constants that they read as globals are checked too. Modules and
        classes are not looked into, so list any method or other module's function that matters.
        """

    @abc.abstractmethod
    def probes(self) -> Iterable[Sequence[Any]]:
        """Small arguments on the CPU that have ties, and that land exactly on each threshold."""

    def settings(self) -> Hashable:
        """Whatever besides the code decides the result. Leave out counters.

        The probes run again each time that it changes.
        """
        return ()

    def is_exact(self, *args: Any, **_: Any) -> bool:
        """Whether `ours` has stock's bits for this call. If not, it is only a rescue.

        No trial and no setting overrides this.
        """
        return True

    def is_repeatable(self) -> bool:
        """Whether a trial may run both `ours` and `stock`: neither keeps state, nor is random."""
        return True

    def in_pieces(self, *args: Any, **_: Any) -> Any:
        """The result from the stock code alone, given a part of the input at a time.

        It is called as `in_pieces(stock, scratch, *arguments)`. Each part should take about
        `scratch` bytes, and that `stock` refuses one which would not fit. If a part runs out of
        memory, it is called again with less. Supply it to rescue a fork with rules of its own.
        """
        raise Mismatch("it cannot be run in pieces")

    def comparable(self, result: Any) -> Any:
        """A result as tensors, which may be in tuples, lists and dicts."""
        return result

    def describe(self, *args: Any, **_: Any) -> str:
        """The size of the call, for the log."""
        return " and ".join(str(tuple(x.shape)) for x in args if isinstance(x, Tensor))

    def box_count(self, *args: Any, **_: Any) -> float:
        """The labelled boxes in the call's fullest image, by which a rescue finds its name.

        It is `math.inf` for the fullest image of the batch, and 0 if labels play no part.
        """
        return 0

    @property
    def scratch(self) -> int:
        """The bytes of temporary memory that `TRITONSAFE_SCRATCH_MB` allows."""
        return scratch_bytes()

    def fits(self, size: float, like: Tensor) -> bool:
        """Whether `size` bytes are free on the device of `like`."""
        return fits(size, like.device)

    def is_known(self) -> bool:
        """Whether all of `code` is `known`. In a rescue, `ours` may stand for other code too.

        So ask this before a shortcut that the probes cannot vouch for.
        """
        runner, call = example_of(self)
        return bool(runner.recognizer and runner.recognizer.is_known(call))

    def has_fast_tier(self) -> bool:
        """For a traced patch, which cannot call the instance and so has no trial and no rescue.

        Ask it from a function that is marked with `torch.compiler.assume_constant_result`.
        """
        runner, call = example_of(self)
        return runner.has_fast_tier(call)


def example_of(substitute: Substitute, args: Sequence[Any] = ()) -> Example:
    """The runner of a substitute, and its call with those arguments."""
    probes_on_gpu = substitute.probe_device is not None
    runner = _runner(type(substitute), substitute.has_trials, probes_on_gpu, substitute.tolerance)
    return Example(runner, _SubstituteCall(None, substitute, args))


@dataclass(eq=False)
class _SubstituteCall(Call):
    #: None, since a substitute runs the installed code by itself.
    function: Any
    owner: Substitute
    args: Sequence[Any]

    op = property(lambda self: self.owner.op)
    min_bytes = property(lambda self: self.owner.least_bytes)

    def stock(self) -> Any:
        return self.owner.stock(*self.args)

    def peak_bytes(self) -> float:
        return self.owner.stock_bytes(*self.args)

    def describe(self) -> str:
        return self.owner.describe(*self.args)

    def box_count(self) -> float:
        return self.owner.box_count(*self.args)

    def comparable(self, result: Any) -> Any:
        return self.owner.comparable(result)

    def is_exact(self) -> bool:
        return self.owner.is_exact(*self.args)

    def is_repeatable(self) -> bool:
        return self.owner.is_repeatable()

    def tensors(self) -> list[Tensor]:
        found = [x for x in self.args if isinstance(x, Tensor)]
        for fields in self.args:
            if isinstance(fields, SimpleNamespace):
                found += tensors_in(vars(fields).values(), depth=2)
        return found


class _SubstituteRecognizer(Recognizer[_SubstituteCall]):
    def _accepted(self, call: _SubstituteCall, ignored: tuple[str, ...]) -> fingerprint.Known:
        return call.owner.known


@functools.lru_cache(maxsize=None)
def _runner(
    kind: type, has_trials: bool, probes_on_gpu: bool, tolerance: float
) -> Runner[_SubstituteCall]:
    """Each `kind` of substitute has its own, and so its own trials."""
    recognizer = _SubstituteRecognizer(
        probes=_probes,
        probes_on_gpu=probes_on_gpu,
        functions=lambda call: call.owner.code(),
        settings=lambda call: call.owner.settings(),
        tolerance=tolerance,
    )
    return Runner([_ours], _in_pieces, recognizer, has_trials)


def _probes(call: _SubstituteCall, _: Traits, device: torch.device) -> Iterator[_SubstituteCall]:
    substitute = call.owner
    if device.type != "cpu":
        substitute = copy.copy(substitute)
        substitute.probe_device = device
    return (replace(call, owner=substitute, args=args) for args in substitute.probes())


def _ours(call: _SubstituteCall, _: Traits) -> Any:
    return call.owner.ours(*call.args)


def _in_pieces(call: _SubstituteCall) -> Any:
    """To the chunker, each byte of scratch memory is a row. A probe has a scratch of its own."""
    scratch = scratch_bytes() if comparing.depth else call.owner.scratch

    def stock(*args: Any) -> Any:
        return stock_on_piece(replace(call, args=args))

    def attempt(size: int) -> Any:
        return call.owner.in_pieces(stock, size, *call.args)

    least = max(1, int(scratch * _LEAST_SCRATCH))
    return run_in_pieces(attempt, scratch, 1, device_of(call.tensors()), least)

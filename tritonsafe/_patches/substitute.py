"""Running our code in the place of a framework's, in two tiers. docs/plugins.md is the guide."""

from __future__ import annotations

import abc
import contextlib
import copy
import math
import traceback
from functools import partial
from typing import Any, Callable, ClassVar, Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tritonsafe import _settings
from tritonsafe._code.fingerprint import unknown_code
from tritonsafe._dispatch import headroom, host_memory, random_state, verification
from tritonsafe._dispatch.modes import has_plain_arithmetic
from tritonsafe._errors import Mismatch, RequestedError, add_note, summary
from tritonsafe._patches.usage import PatchCall, Usage, current_call
from tritonsafe._reporting import images, log
from tritonsafe._reporting.repairs import call_site, record_repair
from tritonsafe_kernels.memory import is_out_of_memory

Function = Callable[..., Any]


class Substitute(abc.ABC):
    """Our code in the place of a framework's. Subclass it, and call an instance from a patch.

    The fast tier runs `ours` where the installed code is `known` and the probes agree. Any other
    code runs as stock while it fits. The rescue tier takes over when it does not: with `ours` if
    the probes agree, or else with `in_pieces` if they agree with that.

    Each method takes the arguments of the call, of which at least one is a tensor. None may change
    its arguments, so that another can take over from it.
    """

    #: What the log calls a rescue.
    op: ClassVar[str]
    #: For each name in `code`, and each global that those functions read: its fingerprints between
    #: spaces, or None if it plays no part in the result.
    known: ClassVar[Mapping[str, str | None]] = {}
    #: A call for which `stock_bytes` is less goes straight to the stock code.
    least_bytes: float = 0
    #: Set it to "cpu" if `probes` makes its tensors here. They are then run on each GPU too, which
    #: rounds and breaks ties in its own way. Where they disagree, `ours` is only a rescue.
    probe_device: torch.device | str | None = None
    #: Set it if the result is one tensor that equals stock's only up to rounding. There is then no
    #: fast tier. The probes compare gradients too, and allow this share of the largest value.
    tolerance: float = 0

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
        """The installed functions and methods that `ours` stands for, by their names in `known`."""

    @abc.abstractmethod
    def probes(self) -> Iterable[Sequence[Any]]:
        """Small arguments on the CPU that have ties, and that land exactly on each threshold."""

    def settings(self) -> Hashable:
        """Whatever besides the code decides the result. The probes run again when it changes."""
        return ()

    def is_quicker(self, *args: Any, **_: Any) -> bool:
        """Whether `ours` is the better choice even though the stock code would fit."""
        return True

    def in_pieces(self, *args: Any, **_: Any) -> Any:
        """The result from the stock code alone, given a part of the input at a time.

        It is called as `in_pieces(stock, scratch, *arguments)`. Each part should take about
        `scratch` bytes, and that `stock` refuses one which would not fit.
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
        return _settings.current.scratch

    def fits(self, size: float, like: Tensor) -> bool:
        """Whether to try for `size` bytes on `like`'s device.

        A GPU raises an error when it is full. On a CPU the system would kill the process.
        """
        return size < math.inf and (like.device.type != "cpu" or host_memory.has_room(size))

    def is_known(self) -> bool:
        """Whether all of `code` is `known`. In a rescue, `ours` may stand for other code too."""
        return not unknown_code(self.code(), self.known)

    def has_fast_tier(self) -> bool:
        """For a traced patch, which cannot call the instance and so has no rescue either."""
        if reason := why_not_fast(self):
            message = f"{self.op} is not protected in compiled code, because {reason}"
            log.warn_once((type(self), reason), message)
        return not reason

    def __call__(self, *args: Any, as_called: Callable[[], Any] | None = None) -> Any:
        """The result. `as_called` makes the caller's own call, if `stock` only imitates it."""
        return _Call(self, args, as_called or partial(self.stock, *args)).run()


#: For a kind of substitute, its code and its settings: why `ours` may not be used, or None.
_verdicts: dict[object, str | None] = {}


def _key(substitute: Substitute, code: Mapping[str, Any]) -> object:
    functions = tuple(getattr(thing, "__func__", thing) for thing in code.values())
    return type(substitute), functions, substitute.settings()


_ROUNDS_DIFFERENTLY = "a rescue rounds differently"


def why_not_fast(substitute: Substitute) -> str | None:
    if substitute.tolerance:
        return _ROUNDS_DIFFERENTLY
    try:
        code = substitute.code()
        if unknown := unknown_code(code, substitute.known):
            return f"the plugin does not know this version of {', '.join(unknown)}"
        key = _key(substitute, code)
    except AttributeError as error:  # a fork has put a class of its own there
        return f"the plugin does not know this code: {error}"
    if key not in _verdicts:
        _verdicts[key] = _probe(substitute, "ours")
    return _verdicts[key]


def why_not_rescued(substitute: Substitute) -> str | None:
    return _probe(substitute, "in_pieces") and _probe(substitute, "ours")


def _probe(substitute: Substitute, way: str) -> str | None:
    """How `way` differs from the stock code on the probes, in its result or its random numbers."""
    start = random_state.now()

    def outcome(function: Function, args: Sequence[Any]) -> Any:
        # It is a call of its own, which the running patch need not answer for.
        with PatchCall(Usage(substitute.op)), random_state.replayed(start):
            result = substitute.comparable(function(*args))
            if substitute.tolerance:
                result = _with_gradients(result, args)
            return result, torch.get_rng_state()

    def differs(found: Any, expected: Any) -> bool:
        if not substitute.tolerance:
            return bool(verification.difference(found, expected))
        is_close = partial(_is_close, tolerance=substitute.tolerance)
        return not (found[1].equal(expected[1]) and all(map(is_close, found[0], expected[0])))

    try:
        with _training_in_full_precision() if substitute.tolerance else torch.no_grad():
            with random_state.replayed(start):
                probes = list(substitute.probes())
            for args in probes:
                function = substitute.ours
                if way == "in_pieces":
                    quarter = int(substitute.stock_bytes(*args) / 4)
                    function = partial(substitute.in_pieces, substitute.stock, quarter)
                if differs(outcome(function, args), outcome(substitute.stock, args)):
                    return "the installed code follows rules of its own"
    except RequestedError:
        raise
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"a probe raised {summary(error)}"
    return None if probes else "there are no probes"


@contextlib.contextmanager
def _training_in_full_precision() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


def _with_gradients(result: Tensor, args: Sequence[Any]) -> list[Tensor]:
    inputs = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
    if not (inputs and result.requires_grad):
        return [result, *map(torch.zeros_like, inputs)]
    weights = torch.linspace(0.5, 2, result.numel()).to(result).view_as(result)
    found = torch.autograd.grad(result, inputs, weights, allow_unused=True)
    return [result, *(torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found))]


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return not found.numel() or bool(
        (found - expected).abs().max() <= tolerance * expected.abs().max()
    )


def _is_too_large(error: Exception) -> bool:
    return is_out_of_memory(error) or "INT_MAX" in str(error)


class _Call:
    """One call of a substitute."""

    def __init__(self, substitute: Substitute, args: Sequence[Any], as_called: Function) -> None:
        self.substitute, self.args, self.as_called = substitute, args, as_called
        self.patch = current_call(substitute.op)
        self.is_fast = False
        #: Why each way that has been tried gave no result.
        self.refusals: dict[str, str] = {}
        self.has_ours_failed = False

    def run(self) -> Any:
        needs = self.substitute.stock_bytes(*self.args)
        if needs < self.substitute.least_bytes:
            return self._run_stock()
        self._set_tier(self._why_tensors_are_odd() or why_not_fast(self.substitute))
        result = self._run_large(needs)
        # Had the stock code raised too, the input would be at fault.
        if self.has_ours_failed and self.is_fast:
            _verdicts[_key(self.substitute, self.substitute.code())] = self.refusals["ours"]
            self._set_tier(self.refusals["ours"])
        return result

    def _run_large(self, needs: float) -> Any:
        fits = self._fits(needs)
        if self.is_fast and (not fits or self._is_better()):
            is_saved = not (fits and headroom.has_room(needs, self._tensor.device))
            result = self._run_fast(needs)
            if "ours" not in self.refusals:
                return self._reported(result, "ours", needs, None) if is_saved else result
        if not fits:
            return self._rescue(needs, None)
        try:
            return self._run_stock()
        except (RuntimeError, MemoryError) as error:
            if not _is_too_large(error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the tensors that did fit
            return self._rescue(needs, error)

    def _is_better(self) -> bool:
        if not self.substitute.is_quicker(*self.args):
            return False
        device = self._tensor.device
        if device.type == "cpu" or self.substitute.probe_device is None:
            return True
        key = _key(self.substitute, self.substitute.code()), device
        if key not in _verdicts:
            there = copy.copy(self.substitute)
            there.probe_device = device
            _verdicts[key] = _probe(there, "ours")
        if _verdicts[key]:
            self._set_tier(f"the probes fail on {device}: {_verdicts[key]}")
        return not _verdicts[key]

    def _rescue(self, needs: float, error: Exception | None) -> Any:
        substitute = self.substitute
        in_pieces = partial(substitute.in_pieces, self._stock_if_it_fits, substitute.scratch)
        for way, function in (("ours", substitute.ours), ("in_pieces", in_pieces)):
            if refusal := self.refusals.get(way) or self._why_it_cannot_rescue(way):
                self.refusals[way] = refusal
                continue
            result = self._attempt(way, function)
            if way not in self.refusals:
                return self._reported(result, way, needs, error)
        reasons = "; ".join(dict.fromkeys(self.refusals.values()))
        message = f"{substitute.describe(*self.args)} cannot be rescued: {reasons}"
        if boxes := substitute.box_count(*self.args):
            message += images.listed(images.find(boxes))
        if error is not None:
            add_note(error, message)
            raise error
        name = self.patch.usage.name
        log.warn_once((name, "no rescue"), f"{name} may run out of memory, and {message}")
        return self._run_stock()

    def _why_it_cannot_rescue(self, way: str) -> str | None:
        """Unknown code is probed each time, since it may have settings that the plugin lacks."""
        if way == "in_pieces":
            return _probe(self.substitute, way)
        return None if self.is_fast else self._why_tensors_are_odd() or _probe(self.substitute, way)

    def _run_stock(self) -> Any:
        self.patch.was_left_to_stock = True
        return self.as_called()

    def _run_fast(self, needs: float) -> Any:
        substitute = self.substitute
        before = random_state.now() if _settings.current.verify else None
        result = self._attempt("ours", substitute.ours)
        if before is not None and "ours" not in self.refusals:

            def stock() -> Any:
                with torch.no_grad(), random_state.replayed(before):
                    return substitute.comparable(self.as_called())

            on_host = needs if self._tensor.device.type == "cpu" or needs == math.inf else 0
            verification.verify(
                self.patch.usage.name, substitute.comparable(result), stock, on_host
            )
        return result

    def _attempt(self, way: str, function: Function) -> Any:
        """The result, unless `refusals` has gained a reason why there is none."""
        try:
            return function(*self.args)
        except Mismatch as mismatch:
            self.refusals[way] = str(mismatch)
            self.patch.usage.left_to_stock(mismatch)
        except Exception as error:
            if isinstance(error, RequestedError) or is_out_of_memory(error):
                raise
            self.refusals[way] = f"the plugin's code raised {summary(error)}"
            self.has_ours_failed |= way == "ours"
        return None

    def _reported(self, result: Any, way: str, needs: float, error: Exception | None) -> Any:
        if error is not None:
            cause = "ran out of memory" if is_out_of_memory(error) else "overflowed INT_MAX"
        elif needs == math.inf:
            cause = "are past the stock code's limit"
        else:
            size = f"{needs / 1e9:,.1f} GB" if needs >= 1e9 else f"{math.ceil(needs / 1e6)} MB"
            cause = f"need about {size}, which is more than is free"
        done = "used tritonsafe's own code" if way == "ours" else "ran the stock code in pieces"
        detail = f"{self.substitute.describe(*self.args)} {cause}; {done}"
        boxes = self.substitute.box_count(*self.args)
        record_repair(self.substitute.op, detail, call_site(), error, boxes=boxes, is_rescue=True)
        self.patch.was_left_to_stock = False
        return result

    def _set_tier(self, reason: str | None) -> None:
        usage = self.patch.usage
        self.is_fast = not reason
        usage.tier = "fast" if self.is_fast else "rescue"
        if reason and reason != _ROUNDS_DIFFERENTLY:  # which loses no fast path
            usage.left_to_stock(reason)
            message = f"{usage.name}: the stock code runs while it fits, because {reason}"
            log.warn_once((usage.name, reason), message)

    @property
    def _tensor(self) -> Tensor:
        return next(x for x in self.args if isinstance(x, Tensor))

    def _fits(self, needs: float) -> bool:
        return self.substitute.fits(needs, self._tensor)

    def _stock_if_it_fits(self, *args: Any) -> Any:
        if not self._fits(self.substitute.stock_bytes(*args)):
            raise Mismatch("even one piece would not fit")
        return self.substitute.stock(*args)

    def _why_tensors_are_odd(self) -> str | None:
        for x in self.args:
            if isinstance(x, Tensor) and not has_plain_arithmetic(x):
                return f"a {type(x).__name__} may have arithmetic of its own"
        return None

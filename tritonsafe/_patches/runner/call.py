"""What a plugin says about its code and the framework's. docs/plugins.md is the guide."""

from __future__ import annotations

import abc
import math
from typing import Any, ClassVar, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from tritonsafe import _settings
from tritonsafe._dispatch import host_memory
from tritonsafe._dispatch import memory as headroom
from tritonsafe._errors import Mismatch


class Description(abc.ABC):
    """The part of `Substitute` that its subclasses supply, and that the tiers read.

    The public attributes are described in `Substitute`'s docstring, where `help` shows them.
    """

    op: ClassVar[str]
    known: ClassVar[Mapping[str, str | None]] = {}
    least_bytes: float = 0
    probe_device: torch.device | str | None = None
    tolerance: float = 0
    has_trials = False
    #: Whether the stock code is known to break ties arbitrarily on a GPU, if seldom visibly so.
    _has_arbitrary_ties = False
    #: Whether `in_pieces` can only take a batch apart, and not one image.
    _pieces_are_images = False
    #: Whether `ours` is for a GPU alone, and goes in front of other substitutes. The caller's own
    #: call reaches those, and they answer for the patch's tier and for all other rescues.
    _is_fused = False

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
        """Whether a trial may run both ways for one call: neither keeps state, nor is random."""
        return True

    def is_quicker(self, *args: Any, **_: Any) -> bool:
        """Without trials: whether `ours` is the better choice though the stock code would fit.

        `TRITONSAFE_FAST=always` does not override this.
        """
        return True

    def in_pieces(self, *args: Any, **_: Any) -> Any:
        """The result from the stock code alone, given a part of the input at a time.

        It is called as `in_pieces(stock, scratch, *arguments)`. Each part should take about
        `scratch` bytes, and that `stock` refuses one which would not fit. Supply it to rescue a
        fork that has rules of its own.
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

        Past the free memory, a CPU's system kills the process, and a GPU on Windows crawls.
        """
        if like.device.type == "cpu":
            return size < math.inf and host_memory.has_room(size)
        return headroom.has_room(size, like.device)

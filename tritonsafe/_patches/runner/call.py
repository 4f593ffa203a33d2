"""One call of a patched function, as the runner and the implementations see it."""

from __future__ import annotations

import abc
import dataclasses
import functools
from types import FunctionType
from typing import Any, ClassVar, Hashable, TypeVar

import torch
from torch import Tensor

from tritonsafe._code.fingerprint import Survey
from tritonsafe._dispatch.memory import is_safe_to_try
from tritonsafe._patches.fallback import tensors_in
from tritonsafe._patches.pieces.chunking import PieceTooLarge

C = TypeVar("C", bound="Call")

CPU = torch.device("cpu")


@dataclasses.dataclass(eq=False)
class Call(abc.ABC):
    """A subclass is a dataclass with a field for each argument.

    A probe, or a piece of a call, is made with `dataclasses.replace`.
    """

    #: The installed function, without our patch.
    function: FunctionType
    #: The object whose method that is, such as an assigner, or None.
    owner: Any

    #: What the log calls a rescue.
    op: ClassVar[str]
    #: A call whose peak is less goes straight to the stock code. By default, only an empty one.
    min_bytes: ClassVar[float] = 1

    @classmethod
    def example(cls: type[C], function: FunctionType, owner: Any = None, **known: Any) -> C:
        """One that is never run, and serves to make probes. Its other arguments are None."""
        fields = dataclasses.fields(cls)
        required = [x.name for x in fields if x.default is x.default_factory]  # neither is set
        return cls(**{**dict.fromkeys(required), **known, "function": function, "owner": owner})

    @abc.abstractmethod
    def stock(self) -> Any:
        """The installed code's result for these arguments."""

    @abc.abstractmethod
    def peak_bytes(self) -> float:
        """About the stock code's peak memory, or `math.inf` if it would fail with any amount."""

    @abc.abstractmethod
    def describe(self) -> str:
        """The size of the call, for the log."""

    def box_count(self) -> float:
        """The labelled boxes in its fullest image. See `Workload.boxes`."""
        return 0

    def comparable(self, result: Any) -> Any:
        """A result as tensors, which may be in tuples, lists and dicts."""
        return result

    def is_exact(self) -> bool:
        """Whether our code has stock's bits for these arguments. If not, it is only a rescue."""
        return True

    def is_repeatable(self) -> bool:
        """Whether a trial may run the call twice: it keeps no state, and is not random."""
        return True

    def has_arbitrary_ties(self) -> bool:
        """Whether the stock code is known to break ties in no fixed way on a GPU."""
        return False

    def tensors(self) -> list[Tensor]:
        """The first is on the call's device. With none, that is the CPU."""
        return list(tensors_in(vars(self).values(), depth=2))

    @functools.cached_property
    def surveys(self) -> dict[Hashable, Survey]:
        """What recognizers have found of the installed code, so that each looks once a call."""
        return {}


def device_of(tensors: list[Tensor]) -> torch.device:
    return tensors[0].device if tensors else CPU


def stock_on_piece(piece: Call) -> Any:
    """`piece.stock()`, for a rescue. It raises if that could get the process killed."""
    if not is_safe_to_try(piece.peak_bytes(), device_of(piece.tensors())):
        raise PieceTooLarge("even one piece would not fit")
    return piece.stock()

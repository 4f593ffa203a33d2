"""What a benchmark is made of."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch

#: The contender that the others are measured against.
OURS = "tritonsafe"

#: Ours with `backend="torch"`, which is what a GPU with no kernel gets.
TORCH_PATH = "tritonsafe, no kernel"

#: It ends the name of a case that runs under a GPU's autocast, as most training does.
MIXED = ", mixed precision"


def precisions(device: torch.device) -> list[bool]:
    """Whether to use mixed precision, for each run of a case."""
    return [True, False] if device.type == "cuda" else [False]


def under_autocast(run: Callable[[], Any]) -> Callable[[], Any]:
    return torch.autocast("cuda")(run)  # type: ignore[no-any-return]


def backward(loss: torch.Tensor) -> None:
    """Outside autocast, as a training loop does it."""
    with torch.autocast("cuda", enabled=False):
        loss.backward()


class Contender(NamedTuple):
    name: str
    run: Callable[..., Any]
    #: Turns its result into the form in which results are compared. Not timed.
    result: Callable[[Any], Any] = lambda result: result
    #: Called before each of its turns. Not timed.
    prepare: Callable[[], Any] = lambda: None
    #: About the memory that it needs. On a CPU, asking for too much gets the process killed.
    needs_bytes: int = 0


class Contest(NamedTuple):
    """Ours comes first. The first peer that runs gives the result that all are checked against."""

    contenders: Sequence[Contender]
    #: The least that any implementation must read and write, if that is what limits the op.
    bytes_moved: int | None = None
    #: Differences of a percent need more rounds than most.
    least_rounds: int = 3
    #: Our contender's `run` takes `backend`, so on a GPU its torch path is timed too.
    has_backends: bool = False
    #: `bytes_moved` go from the host to the GPU, and are held against that link's bandwidth.
    reads_host: bool = False


class Case(NamedTuple):
    op: str
    name: str
    #: Makes the input, which lives only while the case runs.
    build: Callable[[], Contest]
    in_quick: bool = False
    #: The size of that input.
    needs_bytes: int = 0

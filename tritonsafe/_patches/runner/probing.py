"""Comparing one of a substitute's ways with the stock code, on its probes."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe._dispatch import modes, random_state, verification
from tritonsafe._errors import Mismatch, RequestedError, summary
from tritonsafe._patches.runner.call import Description
from tritonsafe._patches.usage import PatchCall, Usage
from tritonsafe_kernels.errors import is_out_of_memory, reraise_interruption

#: Unlike any other reason, it says nothing about the code.
NO_ROOM = "the probes ran out of memory"

#: Within this, the stock code is being compared with, so substitutes inside it give way.
comparing = modes.Depth()


def probe(substitute: Description, way: str) -> str | None:
    """How `way` differs from the stock code on the probes, in its result or its random numbers."""

    def outcome(function: Callable[..., Any], args: Sequence[Any]) -> Any:
        # It is a call of its own, which the running patch need not answer for.
        with PatchCall(Usage(substitute.op)), comparing, random_state.undone() as left:
            result = substitute.comparable(function(*args))
            if substitute.tolerance:
                result = _with_gradients(result, args)
        return result, left.get("torch")

    def differs(found: Any, expected: Any) -> bool:
        if not substitute.tolerance:
            return bool(verification.difference(found, expected))
        is_close = partial(_is_close, tolerance=substitute.tolerance)
        return not (found[1] == expected[1] and all(map(is_close, found[0], expected[0])))

    try:
        with _training_in_full_precision() if substitute.tolerance else torch.no_grad():
            with random_state.undone():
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
        reraise_interruption(error)
        return NO_ROOM if is_out_of_memory(error) else f"a probe raised {summary(error)}"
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

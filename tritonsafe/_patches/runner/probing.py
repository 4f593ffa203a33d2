"""Comparing our code with the stock code, on probes."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe._dispatch import modes, random_state, verification
from tritonsafe._errors import Mismatch, RequestedError, summary
from tritonsafe._patches.pieces.chunking import limited_scratch
from tritonsafe._patches.runner.call import CPU, C
from tritonsafe._patches.runner.recognizer import Recognizer, Traits
from tritonsafe._patches.usage import PatchCall, Usage
from tritonsafe_kernels.errors import is_out_of_memory, reraise_interruption

#: Unlike any other reason, it says nothing about the code.
NO_ROOM = "the probes ran out of memory"
OWN_RULES = "the installed code follows rules of its own"

#: Within this, the stock code is being compared with, so the patches inside it give way.
comparing = modes.Depth()


def probe(
    ours: Callable[[C], Any],
    recognizer: Recognizer[C],
    call: C,
    traits: Traits,
    device: torch.device = CPU,
) -> str | None:
    """How `ours` differs from the stock code on probes like `call`, or None if it does not."""
    tolerance = recognizer.tolerance
    try:
        with _training_in_full_precision() if tolerance else torch.no_grad():
            with random_state.undone():
                probes = list(recognizer.probes(call, traits, device))
            for small in probes:
                found = _outcome(ours, small, tolerance)
                expected = _outcome(type(small).stock, small, tolerance)
                if _differ(found, expected, tolerance):
                    return OWN_RULES
    except RequestedError:
        raise
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:
        reraise_interruption(error)
        return NO_ROOM if is_out_of_memory(error) else f"a probe raised {summary(error)}"
    return None if probes else "there are no probes"


def probe_rescue(
    rescue: Callable[[C], Any], recognizer: Recognizer[C], call: C, traits: Traits = frozenset()
) -> str | None:
    """`probe`, for the stock code in pieces. Each probe is cut in about four."""

    def in_quarters(small: C) -> Any:
        with limited_scratch(int(small.peak_bytes() / 4)):
            return rescue(small)

    return probe(in_quarters, recognizer, call, traits)


def _outcome(run: Callable[[C], Any], call: C, tolerance: float) -> tuple[Any, Any]:
    """The result, and the random state that it leaves."""
    # It is a call of its own, which the running patch need not answer for.
    with PatchCall(Usage(call.op)), comparing, random_state.undone() as left:
        result = call.comparable(run(call))
        if tolerance:
            result = _with_gradients(result, call.tensors())
    return result, left.get("torch")


def _differ(found: tuple[Any, Any], expected: tuple[Any, Any], tolerance: float) -> bool:
    if not tolerance:
        return bool(verification.difference(found, expected))
    (tensors, state), (expected_tensors, expected_state) = found, expected
    are_close = all(_is_close(a, b, tolerance) for a, b in zip(tensors, expected_tensors))
    return not (are_close and state == expected_state)


@contextlib.contextmanager
def _training_in_full_precision() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


def _with_gradients(result: Tensor, arguments: Sequence[Tensor]) -> list[Tensor]:
    """The result, and then its gradient for each argument that requires one."""
    inputs = [x for x in arguments if x.requires_grad]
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

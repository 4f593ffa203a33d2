"""From the last steps' readings, the step at which NaN began, and why."""

from __future__ import annotations

import itertools
import math
import statistics
from typing import Any, NamedTuple, Sequence

from tritonsafe._data import boxes, faults
from tritonsafe._data.current import Held
from tritonsafe._data.inputs import HAS_NAN
from tritonsafe._reporting.causes import Cause
from tritonsafe._reporting.samples import Suspects, capitalized, describe_batches

#: A loss is climbing once its last two values are so many times its earlier ones.
_CLIMB = 5

#: A GradScaler that has come down to this has met no mere overflow.
_LEAST_SCALE = 2**-10

_HEADLINES = {
    "loss": "the loss was not finite at step {step:,}",
    "gradient": "a gradient was not finite at step {step:,}, although the loss was",
    "update": "the weights stopped being finite after step {step:,}",
    "unseen": "the weights stopped being finite between steps {step:,} and {last:,}",
    "start": "the weights were not finite when step {step:,} began",
}

_ON_ANOTHER_RANK = (
    "Ranks share their gradients, so the cause may be in another rank's batch. "
    "`tritonsafe why` compares them."
)
_FROM_A_GRADIENT = (
    "The likely cause is a gradient that does not exist, as that of a root, a norm or a log at 0. "
    "torch.autograd.set_detect_anomaly(True) finds the op."
)
_FROM_FLOAT16 = (
    "The likely cause is overflow under float16, which ends at 65,504. Try bfloat16, or float32 "
    "for the loss."
)


class Step(NamedTuple):
    """What was read after one backward pass. What could not be read counts as finite."""

    number: int
    held: Held
    loss: float | None
    #: A GradScaler's, if one had scaled the loss.
    scale: float | None
    is_gradient_finite: bool
    #: As the last check found them. One at this step came before its optimiser ran.
    are_weights_finite: bool = True

    @property
    def is_loss_finite(self) -> bool:
        return self.loss is None or math.isfinite(self.loss)

    @property
    def is_sound(self) -> bool:
        return self.is_gradient_finite and self.is_loss_finite

    @property
    def has_scale_collapsed(self) -> bool:
        return not self.is_gradient_finite and self.scale is not None and self.scale < _LEAST_SCALE


class Onset(NamedTuple):
    step: int
    #: A key of `_HEADLINES`.
    what: str
    headline: str
    batches: list[Suspects]
    cause: Cause | None

    def lines(self, are_weights_ruined: bool | None) -> list[str]:
        outcome = {True: ". The weights are ruined.", False: ". The weights are still finite."}
        is_news = self.what in ("loss", "gradient") and are_weights_ruined is not None
        first = self.headline + (outcome[bool(are_weights_ruined)] if is_news else ".")
        batches = map(capitalized, describe_batches(self.batches))
        return [first, *batches, *([self.cause.text] if self.cause else [])]

    def as_json(self, are_weights_ruined: bool | None) -> dict[str, Any]:
        return {
            "step": self.step,
            "what": self.what,
            "weights_ruined": are_weights_ruined,
            "text": capitalized(self.lines(are_weights_ruined)[0]),
            "batches": [x.as_json() for x in self.batches],
            "cause": self.cause and self.cause.as_json(),
        }


def climb(losses: Sequence[float]) -> Cause | None:
    """Whether these finite losses, which end at the step in question, have been climbing."""
    if len(losses) < 3:
        return None
    usual = statistics.median(losses[: len(losses) // 2])
    if not (min(losses[-2:]) > _CLIMB * abs(usual) and losses[-1] > usual):
        return None
    text = (
        f"The loss had been climbing, from {usual:.3g} to {losses[-1]:.3g}, so the likely cause is "
        "divergence. Lower the learning rate, warm it up, or clip the gradients."
    )
    return Cause("divergence", text)


def _unsound_run(steps: Sequence[Step]) -> list[Step]:
    """The unsound steps with which they end. An accumulated gradient stays bad until it is used."""
    return list(itertools.takewhile(lambda x: not x.is_sound, reversed(steps)))[::-1]


def _what(step: Step) -> str:
    return "gradient" if step.is_loss_finite else "loss"


def _candidates(steps: Sequence[Step], last_good_check: int) -> tuple[str, list[Step], bool]:
    """What went wrong first, the steps at which it may have, and whether the first is certain."""
    *before, last = steps
    run = _unsound_run(before)
    if last.are_weights_finite and last.has_scale_collapsed:
        first = [*run, last][0]
        return _what(first), [first], False  # it may have been an ordinary overflow
    if last.are_weights_finite and last_good_check == last.number:
        return _what(last), [last], True
    if not (before or last.are_weights_finite):
        return "start", [last], True
    if run and (last.scale is None or not last.are_weights_finite):
        return _what(run[0]), run[:1], True
    if last.are_weights_finite:  # unless the step before has ruined one that was not sampled
        return _what(last), [last, *before[-1:]], True
    if last.is_sound:  # only a check of the weights has seen it
        since = [x for x in before if x.number >= last_good_check] or before[-1:]
        unsound = [x for x in since if not x.is_sound and x.scale is None]
        return (_what(unsound[0]), unsound, False) if unsound else ("unseen", since, False)
    return "update", before[-1:], True


def find(steps: Sequence[Step], last_good_check: int, is_half: bool, has_ranks: bool) -> Onset:
    """The last of `steps` has shown NaN. All the weights were finite at `last_good_check`."""
    what, candidates, is_certain = _candidates(steps, last_good_check)
    step = candidates[0]
    earlier = [x for x in steps if x.number < min(y.number for y in candidates)]
    survived = [batch for x in earlier for batch in x.held.batches]
    found = faults.first_fault(step.held.batches, survived) or faults.first_fault(
        [batch for x in candidates[1:] for batch in x.held.batches], survived
    )
    finite = [x.loss for x in steps if x.number <= step.number and x.is_loss_finite]
    cause = climb([x for x in finite if x is not None])
    batches, role = step.held.batches, step.held.role.replace("running", "not_finite")
    is_certain = is_certain and step.held.is_certain
    if found and (not cause or found[1].kind in (boxes.NOT_FINITE, HAS_NAN)):
        batch, _, cause = found
        if not any(x is batch for x in batches):
            step = next(x for x in candidates if any(y is batch for y in x.held.batches))
            what, is_certain = "update" if step.is_sound else _what(step), False
        batches, role = [batch], "not_finite"
    elif what in ("start", "unseen"):
        batches = []
    elif not cause and what != "loss" and has_ranks:
        cause, is_certain = Cause("gradient", _ON_ANOTHER_RANK), False
    elif not cause and is_half and (what == "loss" or step.scale is None):
        cause = Cause("float16", _FROM_FLOAT16)
    elif not cause and what != "loss":
        cause = Cause("gradient", _FROM_A_GRADIENT)
    headline = _HEADLINES[what].format(step=step.number, last=steps[-1].number)
    culprit = cause and cause.sample
    named = [Suspects(role, is_certain, x.notes().samples(), culprit) for x in batches]
    return Onset(step.number, what, headline, named, cause)

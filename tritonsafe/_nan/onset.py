"""From the last steps' readings, the step at which NaN began, and why."""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

from tritonsafe._data import boxes, faults
from tritonsafe._data.current import Held
from tritonsafe._data.inputs import HAS_NAN, Fault
from tritonsafe._data.tracking import Batch
from tritonsafe._reporting.causes import Cause
from tritonsafe._reporting.samples import Suspects, capitalized, describe_batches

#: A loss is climbing once its last two values are so many times its earlier ones.
_CLIMB = 5

#: A GradScaler that has come down to this has met no mere overflow.
_LEAST_SCALE = 2**-10

_IN_A_BUCKET = 8

_HEADLINES = {
    "loss": "the loss was not finite at step {step:,}",
    "gradient": "a gradient was not finite at step {step:,}, although the loss was",
    "update": "the weights stopped being finite after step {step:,}",
    "unseen": "the weights stopped being finite between steps {step:,} and {last:,}",
    "start": "the weights were not finite when step {step:,} began",
}

_ON_ANOTHER_RANK = "Ranks share their gradients, so the cause may be in another rank's batch."
_FROM_A_GRADIENT = (
    "The likely cause is a gradient that does not exist, as that of a root, a norm or a log at 0. "
    "torch.autograd.set_detect_anomaly(True) finds the op."
)
_FROM_FLOAT16 = (
    "The model runs in float16, which ends at 65,504, so the likely cause is overflow. Try "
    "bfloat16, or float32 for the loss."
)


@dataclass
class Step:
    """What was read after one backward pass. What could not be read counts as finite."""

    number: int
    held: Held
    loss: float | None = None
    #: A GradScaler's, if one had scaled the loss.
    scale: float | None = None
    is_gradient_finite: bool = True
    #: As the last check found them. One at this step came before its optimiser ran.
    are_weights_finite: bool = True
    #: The `id` of the sampled weight, and how often it had been changed. Steps that share both
    #: were accumulated.
    sentinel: int = 0
    version: int = 0
    #: The loss is in float16, and a scaler that we do not know may have made it overflow.
    may_be_scaled: bool = False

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
    #: Whether it is no news unless it ruins the weights.
    may_be_ordinary: bool


class Finding(NamedTuple):
    onset: Onset
    #: None if that is not known.
    are_weights_ruined: bool | None

    def lines(self) -> list[str]:
        found, first = self.onset, f"{self.onset.headline}."
        if found.what in ("loss", "gradient") and self.are_weights_ruined is not None:
            first += f" The weights are {'ruined' if self.are_weights_ruined else 'still finite'}."
        batches = map(capitalized, describe_batches(found.batches))
        return [first, *batches, *([found.cause.text] if found.cause else [])]

    def as_json(self, passed: int | None = None) -> dict[str, Any]:
        """`passed` is the step at which the weights were finite again."""
        found, text = self.onset, capitalized(self.lines()[0])
        if passed:
            text = (
                f"{capitalized(found.headline)}. The weights were finite again by step {passed:,}."
            )
        return {
            "step": found.step,
            "what": found.what,
            "weights_ruined": self.are_weights_ruined and not passed,
            "text": text,
            "batches": [x.as_json() for x in found.batches],
            "cause": found.cause and found.cause.as_json(),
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
    own = [x for x in before if x.sentinel == last.sentinel]  # another model's may lie between
    run = _unsound_run(before) or _unsound_run(own)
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
    if before[-1].version == last.version:  # that weight does not show where the optimiser ran
        return "update", before[-1:], False
    together = itertools.takewhile(lambda x: x.version == before[-1].version, reversed(before))
    accumulated = list(together)
    return "update", accumulated, len(accumulated) == 1


def _faulty(steps: Sequence[Step], candidates: list[Step]) -> tuple[Batch, Fault, Cause] | None:
    """A fault in the first candidate's batches, or else in the others'."""
    others = candidates[1:]
    if candidates[0].held.role == "recent":  # a sample may wait for some steps in a bucket
        others = others + [x for x in steps if 0 < candidates[0].number - x.number <= _IN_A_BUCKET]
    start = min(x.number for x in (candidates[0], *others))
    survived = [batch for x in steps if x.number < start for batch in x.held.batches]
    later = [batch for x in others for batch in x.held.batches]
    own = faults.first_fault(candidates[0].held.batches, survived)
    return own or faults.first_fault(later, survived)


def _cause_with_no_sample(step: Step, what: str, is_half: bool, has_ranks: bool) -> Cause | None:
    if what in ("start", "unseen"):
        return None
    if what != "loss" and has_ranks:
        return Cause("gradient", _ON_ANOTHER_RANK)
    if is_half and (what == "loss" or step.scale is None):
        return Cause("float16", _FROM_FLOAT16)
    return None if what == "loss" else Cause("gradient", _FROM_A_GRADIENT)


def find(steps: Sequence[Step], last_good_check: int, is_half: bool, has_ranks: bool) -> Onset:
    """The last of `steps` has shown NaN. All the weights were finite at `last_good_check`."""
    what, candidates, is_certain = _candidates(steps, last_good_check)
    step = candidates[0]
    losses = (x.loss for x in steps if x.number <= step.number and x.is_loss_finite)
    cause = climb([x for x in losses if x is not None])
    fault = _faulty(steps, candidates)
    if fault and (not cause or fault[1].kind in (boxes.NOT_FINITE, HAS_NAN)):
        batch, _, cause = fault
        batches, role = [batch], "running"
        owners = (x for x in candidates if any(y is batch for y in x.held.batches))
        if (owner := next(owners, step)) is not step and what != "update":
            step, what, is_certain = owner, "update" if owner.is_sound else _what(owner), False
    else:
        cause = cause or _cause_with_no_sample(step, what, is_half, has_ranks)
        batches, role = [] if what in ("start", "unseen") else step.held.batches, step.held.role
        if what == "update" and len(candidates) > 1:
            batches, role = [y for x in reversed(candidates) for y in x.held.batches], "one_of"
    is_certain = is_certain and step.held.is_certain and (what == "loss" or not has_ranks)
    role = role.replace("running", "not_finite")
    culprit = cause and cause.sample
    named = [Suspects(role, is_certain, x.notes().samples(), culprit) for x in batches]
    headline = _HEADLINES[what].format(step=step.number, last=steps[-1].number)
    may_be_ordinary = step.may_be_scaled and step.loss in (math.inf, -math.inf)
    return Onset(step.number, what, headline, named, cause, may_be_ordinary)

"""Whether the installed code may have the fast tier: it is known, and the probes agree."""

from __future__ import annotations

import collections
import copy
import weakref
from typing import Hashable

import torch

from tritonsafe._code import fingerprint
from tritonsafe._dispatch import random_state
from tritonsafe._patches.runner.call import Description
from tritonsafe._patches.runner.probing import NO_ROOM, probe

ROUNDS_DIFFERENTLY = "a rescue rounds differently"
UNSETTLED = "its settings keep changing, and each needs probes of its own"
PROFILED = "a profiler is running, under which the probes could disturb other threads"

#: These hold for one call alone.
PASSING = UNSETTLED, PROFILED, NO_ROOM

#: The probes take far longer than a small call. A few sets of settings, such as a cascade's, are
#: probed at once. Any further set must first last for enough calls to pay for that.
_FREE_SETTINGS, _CALLS_TO_PAY = 4, 256

#: No more sets of settings than this are remembered.
_MOST_SETTINGS = 256

_CPU = torch.device("cpu")


class _Verdicts:
    """For one kind of substitute and one version of its code."""

    def __init__(self) -> None:
        #: For each set of settings, and then each device: why `ours` may not be used, or None.
        self.reasons: dict[Hashable, dict[str, str | None]] = {}
        self.waits: collections.Counter[Hashable] = collections.Counter()

    def must_wait(self, settings: Hashable) -> bool:
        if settings in self.reasons or len(self.reasons) < _FREE_SETTINGS:
            return False
        if len(self.waits) > _MOST_SETTINGS:
            self.waits.clear()
        self.waits[settings] += 1
        return self.waits[settings] < _CALLS_TO_PAY

    def of(self, settings: Hashable) -> dict[str, str | None]:
        if len(self.reasons) > _MOST_SETTINGS:
            self.reasons.clear()
        return self.reasons.setdefault(settings, {})


_verdicts: weakref.WeakKeyDictionary[fingerprint.Survey, _Verdicts] = weakref.WeakKeyDictionary()


def survey(substitute: Description) -> fingerprint.Survey:
    return fingerprint.survey(substitute.code(), substitute.known, type(substitute))


def identity(substitute: Description) -> Hashable:
    """Where the code is written, which quickly tells apart the versions that one process runs."""
    try:
        codes = [getattr(x, "__code__", None) for x in substitute.code().values()]
    except AttributeError:  # `why_not_fast` reports it
        return None
    return tuple((code.co_filename, code.co_firstlineno) for code in codes if code)


def why_not_fast(
    substitute: Description, device: torch.device = _CPU, may_wait: bool = False
) -> str | None:
    """If it `may_wait`, the stock code can take this call, and the probes need not run yet."""
    if substitute.tolerance:
        return ROUNDS_DIFFERENTLY
    try:
        found = survey(substitute)
        if found.unknown:
            return f"the plugin does not know this version of {', '.join(found.unknown)}"
        settings = _settings_of(substitute)
    except AttributeError as error:  # a fork has put a class of its own there
        return f"the plugin does not know this code: {error}"
    verdicts = _verdicts.get(found) or _verdicts.setdefault(found, _Verdicts())
    if may_wait and verdicts.must_wait(settings):
        return UNSETTLED
    reasons = verdicts.of(settings)
    for place in (device,) if substitute._is_fused else (_CPU, device):
        if str(place) not in reasons:
            if may_wait and not random_state.can_tell_threads_apart():
                return PROFILED
            if (reason := _probe_on(place, substitute)) == NO_ROOM:
                return reason
            reasons[str(place)] = reason
        if reason := reasons[str(place)]:
            return reason
    return None


def _settings_of(substitute: Description) -> Hashable:
    return substitute.settings(), torch.get_default_dtype()


def _probe_on(device: torch.device, substitute: Description) -> str | None:
    if device.type == "cpu":
        return probe(substitute, "ours")
    if substitute.probe_device is None:
        return None
    there = copy.copy(substitute)
    there.probe_device = device
    reason = probe(there, "ours")
    return reason if reason in (None, NO_ROOM) else f"the probes fail on {device}: {reason}"


def end_fast_tier(substitute: Description, device: torch.device, reason: str) -> None:
    """For this code and these settings."""
    verdicts = _verdicts.setdefault(survey(substitute), _Verdicts())
    verdicts.of(_settings_of(substitute))[str(device)] = reason


def why_not_rescued(substitute: Description) -> str | None:
    """As a clause for `status`."""
    of_ours = probe(substitute, "ours")
    if of_ours and probe(substitute, "in_pieces"):
        return f"it cannot be rescued, because {of_ours}"
    if of_ours and substitute._pieces_are_images:
        return f"a batch is rescued, but one image that does not fit is not, because {of_ours}"
    return None

"""Whether the installed code may have the fast tier: it is known, and the probes agree."""

from __future__ import annotations

import collections
import weakref
from typing import Hashable

import torch

from tritonsafe._code.fingerprint import Survey
from tritonsafe._dispatch import random_state
from tritonsafe._patches.runner.call import CPU, C
from tritonsafe._patches.runner.implementation import Implementation
from tritonsafe._patches.runner.probing import NO_ROOM, OWN_RULES, probe
from tritonsafe._patches.runner.recognizer import RuleSet, Traits

ROUNDS_DIFFERENTLY = "a rescue rounds differently"
UNSETTLED = "its settings keep changing, and each needs probes of its own"
PROFILED = "a profiler is running, under which the probes could disturb other threads"
#: These reasons hold for one call alone.
PASSING = UNSETTLED, PROFILED, NO_ROOM

#: The probes take far longer than a small call. A few sets of settings, such as a cascade's, are
#: probed at once. Any further set must first last for enough calls to pay for that.
_FREE_SETTINGS, _CALLS_TO_PAY = 4, 256
#: No more sets of settings than this are remembered.
_MOST_SETTINGS = 256


class _Findings:
    """What the probes have shown of one version of the installed code."""

    def __init__(self) -> None:
        #: For code that is not known.
        self.traits: Traits | None = None
        #: By settings, implementation and device: why that may not be used, or None.
        self._reasons: dict[Hashable, dict[Hashable, dict[str, str | None]]] = {}
        self._waits: collections.Counter[Hashable] = collections.Counter()

    def must_wait(self, settings: Hashable) -> bool:
        if settings in self._reasons or len(self._reasons) < _FREE_SETTINGS:
            return False
        if len(self._waits) > _MOST_SETTINGS:
            self._waits.clear()
        self._waits[settings] += 1
        return self._waits[settings] < _CALLS_TO_PAY

    def reasons(self, settings: Hashable, implementation: Hashable) -> dict[str, str | None]:
        if len(self._reasons) > _MOST_SETTINGS:
            self._reasons.clear()
        return self._reasons.setdefault(settings, {}).setdefault(implementation, {})


_findings: weakref.WeakKeyDictionary[Survey, _Findings] = weakref.WeakKeyDictionary()


def _findings_of(survey: Survey) -> _Findings:
    return _findings.get(survey) or _findings.setdefault(survey, _Findings())


def traits_of(implementation: Implementation[C], call: C) -> Traits:
    """Unknown code is probed for them. It may keep state, so only a rescue may ask about that."""
    recognizer = implementation.recognizer
    if recognizer.known is None:
        return frozenset()
    survey = recognizer.survey_of_own(call)
    if not survey.unknown:
        return recognizer.listed_traits(call)
    findings = _findings_of(survey)
    if findings.traits is not None:
        return findings.traits
    rules, reason = find_rules(implementation, call)
    if reason != NO_ROOM:
        findings.traits = _traits_in(rules)
    return _traits_in(rules)


def find_rules(
    implementation: Implementation[C], call: C, device: torch.device = CPU
) -> tuple[RuleSet, str | None]:
    """The first rule set that passes the probes, or else the last, and why that does not."""
    rules: RuleSet = {}
    reason: str | None = OWN_RULES
    for rules in implementation.recognizer.rule_sets(call):
        reason = probe_with(_traits_in(rules), implementation, call, device)
        if reason in (None, NO_ROOM):
            break
    return rules, reason


def _traits_in(rules: RuleSet) -> Traits:
    return {trait for traits in rules.values() for trait in traits}


def probe_with(
    traits: Traits, implementation: Implementation[C], call: C, device: torch.device = CPU
) -> str | None:
    function, recognizer = implementation.function, implementation.recognizer
    return probe(lambda small: function(small, traits), recognizer, call, traits, device)


def why_not_fast(
    implementation: Implementation[C], call: C, device: torch.device = CPU, may_wait: bool = False
) -> str | None:
    """If it `may_wait`, the stock code can take this call, and the probes need not run yet."""
    recognizer = implementation.recognizer
    if recognizer.tolerance:
        return ROUNDS_DIFFERENTLY
    try:
        survey = recognizer.survey(call)
        if survey.unknown:
            return f"the plugin does not know this version of {', '.join(survey.unknown)}"
        settings = recognizer.all_settings(call)
    except AttributeError as error:  # a fork has put a class of its own there
        return f"the plugin does not know this code: {error}"

    findings = _findings_of(survey)
    if may_wait and findings.must_wait(settings):
        return UNSETTLED
    reasons = findings.reasons(settings, implementation)
    for place in _devices_to_probe(implementation, device):
        if str(place) not in reasons:
            if may_wait and not random_state.can_tell_threads_apart():
                return PROFILED
            reason = probe_with(recognizer.listed_traits(call), implementation, call, place)
            if reason == NO_ROOM:
                return reason
            if reason and place != CPU:
                reason = f"the probes fail on {place}: {reason}"
            reasons[str(place)] = reason
        if reason := reasons[str(place)]:
            return reason
    return reasons.get(str(device))  # from `end_fast_tier`


def _devices_to_probe(
    implementation: Implementation[C], device: torch.device
) -> list[torch.device]:
    if implementation.is_fused:
        return [device]
    if implementation.recognizer.probes_on_gpu and device != CPU:
        return [CPU, device]
    return [CPU]


def end_fast_tier(
    implementation: Implementation[C], call: C, device: torch.device, reason: str
) -> None:
    """For this version of the code, with these settings, on that device."""
    recognizer = implementation.recognizer
    findings = _findings_of(recognizer.survey(call))
    findings.reasons(recognizer.all_settings(call), implementation)[str(device)] = reason


def where_written(implementation: Implementation[C], call: C) -> Hashable:
    """The code's files and lines, which quickly tell apart the versions that one process runs."""
    try:
        functions = implementation.recognizer.installed(call).values()
    except AttributeError:  # `why_not_fast` reports it
        return None
    codes = (getattr(function, "__code__", None) for function in functions)
    return tuple((code.co_filename, code.co_firstlineno) for code in codes if code)

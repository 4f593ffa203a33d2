"""What a plugin says about the installed code that its own stands for."""

from __future__ import annotations

import functools
import json
import pkgutil
from dataclasses import dataclass
from typing import (
    AbstractSet,
    Any,
    Callable,
    Generic,
    Hashable,
    Iterable,
    Mapping,
    NamedTuple,
    Sequence,
)

import torch

from tritonsafe._code import fingerprint
from tritonsafe._patches.runner.call import C, Call

#: The names of the rules that the installed code follows, of those in which releases differ.
Traits = AbstractSet[str]
#: One combination of traits that our code can follow. It gives each function, by its name in the
#: table of known code, the traits that this function decides.
RuleSet = Mapping[str, Sequence[str]]


class KnownCode(NamedTuple):
    """One table of the `known.json` that is beside a module. tools/add_release.py writes it."""

    module: str
    table: str

    def rows(self) -> dict[str, dict[str, Any]]:
        """For each function's name and each of its fingerprints: its releases and traits."""
        return _tables(self.module.rpartition(".")[0]).setdefault(self.table, {})


@functools.lru_cache(maxsize=None)
def _tables(package: str) -> dict[str, dict[str, dict[str, Any]]]:
    return dict(json.loads(pkgutil.get_data(package, "known.json") or "")["tables"])


@functools.lru_cache(maxsize=None)
def fingerprints(known: KnownCode, ignored: tuple[str, ...]) -> fingerprint.Known:
    listed = {name: " ".join(versions) for name, versions in known.rows().items()}
    return {**listed, **dict.fromkeys(ignored)}


def _only_the_target(call: Call) -> Mapping[str, Any]:
    return {"target": call.function}


@dataclass(frozen=True, eq=False)
class Recognizer(Generic[C]):
    """How to tell whether our code computes what the installed code does.

    Args:
        probes: given a call, the traits and a device, it makes small calls like that one. They
            should have ties, and land exactly on each threshold.
        probes_on_gpu: whether the probes are run on each GPU too, which rounds and breaks ties in
            its own way. If not, their device is always the CPU.
        known: the fingerprints of known code. Without any, there is no fast tier.
        functions: the installed functions that our code stands for, by their names in `known`.
            The functions and constants that they read as globals are checked too.
        methods: the names of the owner's methods that those functions call, in any release.
        attributes: the names of the owner's attributes that they read. The probes run again
            whenever one changes.
        settings: whatever else decides the result, if anything does.
        ignored: the globals that play no part in the result.
        borrowed: methods and globals that our code calls just as the stock code does. They need
            not be known, but unknown ones may keep state, so no trial runs them twice.
        borrows_nothing_with: a trait with which those too must be known.
        rule_sets: the combinations of traits that our code can follow, the newest first. Known code
            has its traits in the table, and other code gets the first that passes the probes.
        tolerance: for a result that is one tensor, and is the same only up to rounding. The probes
            compare gradients too, and allow an error of this share of the largest value.
    """

    probes: Callable[[C, Traits, torch.device], Iterable[C]]
    probes_on_gpu: bool = False
    known: KnownCode | None = None
    functions: Callable[[C], Mapping[str, Any]] = _only_the_target
    methods: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    settings: Callable[[C], Hashable] = lambda call: None
    ignored: tuple[str, ...] = ()
    borrowed: tuple[str, ...] = ()
    borrows_nothing_with: str | None = None
    rule_sets: Callable[[C], Iterable[RuleSet]] = lambda call: [{}]
    tolerance: float = 0

    def installed(self, call: C) -> dict[str, Any]:
        """Each function that must be known, by its name in the table."""
        return {**self.functions(call), **_definitions(call.owner, self.methods)}

    def all_settings(self, call: C) -> tuple[Any, ...]:
        values = tuple(repr(getattr(call.owner, name, None)) for name in self.attributes)
        return type(call.owner), values, self.settings(call), torch.get_default_dtype()

    def is_known(self, call: C) -> bool:
        return not self.survey(call).unknown

    def listed_traits(self, call: C) -> Traits:
        """Those of the functions that are known. This runs none of the installed code."""
        rows = self.known.rows() if self.known else {}
        found: set[str] = set()
        for name, hashed, _ in self.survey_of_own(call).seen:
            found.update(rows.get(name, {}).get(hashed, {}).get("traits", ()))
        return found

    def survey(self, call: C) -> fingerprint.Survey:
        """Of the code that must be known for the fast tier."""
        if self.borrows_nothing_with and self.borrows_nothing_with in self.listed_traits(call):
            return self.survey_with_borrowed(call)
        return self.survey_of_own(call)

    def survey_of_own(self, call: C) -> fingerprint.Survey:
        return self._survey(call, with_borrowed=False)

    def survey_with_borrowed(self, call: C) -> fingerprint.Survey:
        return self._survey(call, with_borrowed=bool(self.borrowed))

    def _survey(self, call: C, with_borrowed: bool) -> fingerprint.Survey:
        # Subclasses may share all these functions, and yet differ in their traits.
        asker = self, id(type(call.owner)), with_borrowed
        if asker not in call.surveys:
            functions, ignored = self.installed(call), self.ignored
            if with_borrowed:
                functions.update(_definitions(call.owner, self.borrowed))
            else:
                ignored += self.borrowed
            accepted = self._accepted(call, ignored)
            call.surveys[asker] = fingerprint.survey(functions, accepted, asker)
        return call.surveys[asker]

    def _accepted(self, call: C, ignored: tuple[str, ...]) -> fingerprint.Known:
        return fingerprints(self.known, ignored) if self.known else {}


def _definitions(owner: Any, names: Sequence[str]) -> dict[str, Any]:
    """Each definition of those methods. One that overrides `name` is `subclass.name`, and so on."""
    scopes = [*reversed(type(owner).__mro__), owner]
    found = {}
    for name in names:
        key = name
        for scope in scopes:
            if name in getattr(scope, "__dict__", ()):
                found[key] = getattr(scope, name)
                key = f"subclass.{key}"
    return found

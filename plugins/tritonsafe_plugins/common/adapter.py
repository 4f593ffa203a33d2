"""The `Substitute` that each built-in fast path starts from, and how it learns the code's traits.

A trait names a rule in which releases differ. Known code has its traits in `_known/*.json`, which
tools/add_release.py writes. Any other code has those of the first rule set that passes the probes.
"""

from __future__ import annotations

import copy
import functools
import json
import pkgutil
import weakref
from typing import Any, Callable, ClassVar, Dict, Iterable

from tritonsafe._code import fingerprint
from tritonsafe._patches.runner.probing import NO_ROOM, probe
from tritonsafe.plugin import Substitute
from tritonsafe_plugins.common.arguments import Arguments, Given, class_of

#: For each name in `Adapter.code`, the traits that this function decides, between spaces.
RuleSet = Dict[str, str]

_probed: weakref.WeakKeyDictionary[fingerprint.Survey, set[str]] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=None)
def rows(table: str) -> Any:
    """For each name in `Adapter.code` and each of its fingerprints: its releases and traits."""
    plugin, name = table.split(":")
    text = pkgutil.get_data(f"tritonsafe_plugins.{plugin}", "known.json")
    return json.loads(text or "")["tables"].get(name, {})


@functools.lru_cache(maxsize=None)
def known(table: str, unread: str) -> fingerprint.Known:
    listed = {name: " ".join(versions) for name, versions in rows(table).items()}
    return {**listed, **dict.fromkeys(unread.split())}


class Adapter(Substitute):
    """Stands for a `method` of an `owner`. Trials decide, so only empty input is too small."""

    has_trials, least_bytes = True, 1

    #: Its known code, as `"plugin:name"`. The names in the next four are between spaces.
    table: ClassVar[str]
    #: The owner's methods that `method` calls in any release, and its attributes that they read.
    helpers = attributes = ""
    #: The globals that play no part in the result, or that `ours` uses as stock does.
    unread = ""
    #: The same, for methods and globals that may keep state. A fork's own are not run twice.
    borrowed = ""

    _traits: set[str] | None = None

    def __init__(self, method: Any, owner: Any = None, row: str = "") -> None:
        self.method, self.owner, self.row = method, owner, row

    @classmethod
    def call(cls, row: str, stock: Any, owner: Any, /, *args: Any, **extra: Any) -> Any:
        """The replacement for a patch."""
        given = Given(**Arguments(row, stock.__code__).read(stock, args), owner=owner, extra=extra)
        return cls(stock, owner, row).run(given, functools.partial(stock, owner, *args, **extra))

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        return self(given, as_called=as_called)

    @classmethod
    def example(cls, row: str, stock: Any) -> Any:
        """For `status`, which has no call to go by."""
        return cls(stock, cls.usual_owner(class_of(stock)), row)

    @staticmethod
    def usual_owner(kind: Any) -> Any:
        return kind()

    def stock(self, *args: Any, **_: Any) -> Any:
        (given,) = args
        own = Arguments(self.row, self.method.__code__).write(self.method, given)
        return self.method(given.owner or self.owner, *own, **(given.extra or {}))

    def settings(self) -> Any:
        values = (repr(getattr(self.owner, name, None)) for name in self.attributes.split())
        return (type(self.owner), *values)

    def code(self) -> dict[str, Any]:
        return {"target": self.method, **self.methods(self.helpers)}

    def methods(self, names: str) -> dict[str, Any]:
        """Each definition of them. One that overrides `name` is `subclass.name`, and so on."""
        found, scopes = {}, [*type(self.owner).__mro__[::-1], self.owner]
        for name in names.split():
            owners = (scope for scope in scopes if name in getattr(scope, "__dict__", ()))
            found.update({"subclass." * n + name: getattr(x, name) for n, x in enumerate(owners)})
        return found

    @property
    def known(self) -> Any:  # type: ignore[override]
        return known(self.table, f"{self.unread} {self.borrowed}")

    def is_repeatable(self) -> bool:
        return not (self.borrowed and self.survey_with_borrowed().unknown)

    def survey_with_borrowed(self) -> fingerprint.Survey:
        """All that its table lists."""
        code = {**self.code(), **self.methods(self.borrowed)}
        return fingerprint.survey(code, known(self.table, self.unread), "borrowed")

    @functools.cached_property
    def _survey(self) -> fingerprint.Survey:
        table = known(self.table, f"{self.unread} {self.borrowed}")
        return fingerprint.survey(self.code(), table, (type(self), id(type(self.owner))))

    @property
    def listed_traits(self) -> set[str]:
        """Those of the functions that are known. Unlike `traits`, this runs none of the code."""
        found = (rows(self.table).get(name, {}).get(x, {}) for name, x, _ in self._survey.seen)
        return {trait for row in found for trait in row.get("traits", ())}

    @property
    def traits(self) -> set[str]:
        """Ask only in `ours` and `probes`. A fork may keep state, so only a rescue may probe it."""
        if self._traits is None:
            is_known = not self._survey.unknown
            self._traits = self.listed_traits if is_known else _probed.get(self._survey)
        if self._traits is None:
            rules, reason = self.find_rules()
            self._traits = _traits_in(rules)
            if reason != NO_ROOM:
                _probed[self._survey] = self._traits
        return self._traits

    def rule_sets(self) -> Iterable[RuleSet]:
        """Those that `ours` can follow, the newest first."""
        return [{}]

    def find_rules(self) -> tuple[RuleSet, str | None]:
        """The first that passes the probes, or else the last, and why that does not."""
        rules: RuleSet = {}
        reason: str | None = "the installed code follows rules of its own"
        for rules in self.rule_sets():
            trying = copy.copy(self)
            trying._traits = _traits_in(rules)
            if (reason := probe(trying, "ours")) in (None, NO_ROOM):
                break
        return rules, reason


def _traits_in(rules: RuleSet) -> set[str]:
    return set(" ".join(rules.values()).split())

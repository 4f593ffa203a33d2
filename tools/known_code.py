"""Reading and writing a plugin's file of known code."""

from __future__ import annotations

import collections
import itertools
import json
import re
from pathlib import Path
from typing import Any

from releases import PLUGINS, Refusal

KNOWN = Path(__file__).resolve().parents[1] / "plugins" / "tritonsafe_plugins"


def order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


class KnownCode:
    """In the file, a row's releases are runs such as `"8.0.0..8.0.30 8.1.2"` of those listed."""

    def __init__(self, folder: Path, package: str) -> None:
        self.path = folder / PLUGINS[package] / "known.json"
        data = json.loads(self.path.read_bytes()) if self.path.exists() else {}
        self.listed = {name: text.split() for name, text in data.get("releases", {}).items()}
        #: By table, name and fingerprint.
        self.rows: dict[tuple[str, ...], Any] = {
            (table, name, fingerprint): {**row, "releases": self._each(row["releases"])}
            for table, names in data.get("tables", {}).items()
            for name, versions in names.items()
            for fingerprint, row in versions.items()
        }

    def _each(self, runs: dict[str, str]) -> set[tuple[str, str]]:
        found: set[tuple[str, str]] = set()
        for name, text in runs.items():
            for ends in ([*map(self.listed[name].index, run.split(".."))] for run in text.split()):
                found.update((name, x) for x in self.listed[name][ends[0] : ends[-1] + 1])
        return found

    def _runs(self, releases: set[tuple[str, str]]) -> dict[str, str]:
        found = collections.defaultdict(list)
        for name, versions in sorted(self.listed.items()):
            for is_in, run in itertools.groupby(
                [(name, x) for x in versions], releases.__contains__
            ):
                if is_in:
                    (_, first), *rest = run
                    found[name].append(f"{first}..{rest[-1][1]}" if rest else first)
        return {name: " ".join(runs) for name, runs in found.items()}

    @staticmethod
    def _key(seen: Any) -> tuple[str, ...]:
        return seen["table"], seen["name"], seen["fingerprint"]

    def has(self, seen: Any) -> bool:
        return self._key(seen) in self.rows

    def nearest(self, seen: list[Any]) -> tuple[str, str] | None:
        """The release that has the most of these fingerprints, and of several the newest."""
        shared = collections.Counter(
            {(name, x): 0 for name in self.listed for x in self.listed[name]}
        )
        for key in set(map(self._key, seen)) & self.rows.keys():
            shared.update(self.rows[key]["releases"])
        return max(shared, key=lambda x: (shared[x], order(x[1])), default=None)

    def add(self, name: str, version: str, seen: list[Any]) -> None:
        self.listed[name] = sorted({*self.listed.get(name, ()), version}, key=order)
        for one in seen:
            row = self.rows.setdefault(self._key(one), {"releases": set()})
            row["releases"].add((name, version))
            if (
                one["traits"] is not None
                and row.setdefault("traits", one["traits"]) != one["traits"]
            ):
                raise Refusal(
                    f"{one['qualname']} shows the traits {one['traits']}, but the same code is "
                    f"listed with {row['traits']}. Some other function must decide those."
                )

    def write(self) -> None:
        """One row a line, and all at once."""

        def age(key: tuple[str, ...]) -> Any:
            return key[:2], min((name, order(x)) for name, x in self.rows[key]["releases"]), key

        tables: Any = {}
        for table, name, fingerprint in sorted(self.rows, key=age):
            row = self.rows[table, name, fingerprint]
            row = {**row, "releases": self._runs(row["releases"])}
            tables.setdefault(table, {}).setdefault(name, {})[fingerprint] = row
        listed = {name: " ".join(versions) for name, versions in sorted(self.listed.items())}
        data = {"version": 1, "written by": "tools/add_release.py", "tables": tables}
        text = json.dumps({**data, "releases": listed}, indent=1)
        self.path.parent.mkdir(exist_ok=True)
        draft = self.path.with_suffix(".draft")
        draft.write_text(re.sub(r"\n {5,}|\n {4}(?=\})", " ", text) + "\n", encoding="utf-8")
        draft.replace(self.path)

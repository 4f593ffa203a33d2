"""`tritonsafe status`."""

from __future__ import annotations

import argparse
import json
from typing import Any, Iterator

from tritonsafe import _startup
from tritonsafe._cli import survey
from tritonsafe._patches import activation
from tritonsafe._status import status


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--json", action="store_true", help="print the same facts as JSON")
    arguments = parser.parse_args(argv)
    activation.activate()
    found = status()
    if found["active"] and not _startup.has_hook_run:
        found["problems"].append(
            "tritonsafe did not start by itself, because Python has not read its tritonsafe.pth. "
            "Install it into this environment with pip, or add `import tritonsafe` to the program."
        )
    found["plugins"] = [survey.completed(plugin) for plugin in found["plugins"]]
    print(json.dumps(found, indent=2) if arguments.json else "\n".join(_lines(found)))
    return 0


def _lines(found: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{name} {version or 'absent'}" for name, version in found["versions"].items())
    yield f"device: {found['device']}"
    yield "settings: " + ", ".join(
        f"{name}={','.join(value) if isinstance(value, tuple) else value}"
        for name, value in found["settings"].items()
        if value not in (None, ())
    )
    yield from (f"problem: {problem}" for problem in found["problems"])
    if found["advice"]:
        yield found["advice"]

    yield "\nops, each with its implementations in order of preference"
    backend = found["settings"]["backend"]
    reasons: dict[str, int] = {}
    for op, candidates in found["ops"].items():
        usable, notes = [], []
        for candidate in candidates:
            name, problem = candidate["name"], candidate["problem"]
            if backend not in ("auto", candidate["backend"]):
                problem = problem or f"TRITONSAFE_BACKEND is {backend}"
            if not problem:
                usable.append(name)
            elif name == "triton" or candidate["problem"]:
                number = reasons.setdefault(problem, len(reasons) + 1)
                notes.append(f"no {'kernel' if name == 'triton' else name} [{number}]")
        verdict = ", ".join(["has a kernel"] * ("triton" in usable) + notes)
        order = ", ".join(usable) or "torch in plugins; direct calls raise"
        yield f"  {op:<14} {verdict:<14} {order}"
    yield from (f"  [{number}] {reason}" for reason, number in reasons.items())

    yield "\nplugins" if found["active"] else "\nplugins: none, because TRITONSAFE_DISABLE is set"
    for plugin in found["plugins"]:
        present = [patch for patch in plugin["patches"] if patch["state"] != "absent"]
        headline = plugin["problem"] or ("" if present else "not installed")
        yield f"  {plugin['name']}: {headline}".rstrip()
        for patch in present:
            tier = f", in the {patch['tier']} tier" if patch["tier"] else ""
            yield f"    {patch['state']:<8} {patch['target']}{tier}"
            yield f"             {patch['detail'] or patch['reason']}"
        if plugin["advice"]:
            yield f"    to mend: {plugin['advice']}"

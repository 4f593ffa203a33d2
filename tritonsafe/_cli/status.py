"""`tritonsafe status`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from typing import Any, Iterator

from tritonsafe import _settings, _startup
from tritonsafe._cli.survey import survey
from tritonsafe._cli.uncovered import uncovered, unpatched_assigners
from tritonsafe._cli.verdict import Obstacle, judge
from tritonsafe._code import discovery
from tritonsafe._patches import activation
from tritonsafe._patches.plugins import needs_of
from tritonsafe._reporting import log
from tritonsafe._status import status

_DISABLED = Obstacle("TRITONSAFE_DISABLE switches everything off", "Unset TRITONSAFE_DISABLE.")
_NO_HOOK = Obstacle(
    "tritonsafe did not start by itself, because Python has not read its tritonsafe.pth",
    "Add `import tritonsafe` to the program.",
)
_RAISES = Obstacle(
    "TRITONSAFE_ON_REPAIR=raise stops a run where a repair would be made",
    "Unset TRITONSAFE_ON_REPAIR.",
)
_ONLY_THE_PATH = (
    "Only Python's path was searched. In a checkout, run `python -m tritonsafe status`.",
    "This cannot see folders that a program adds to sys.path as it runs: put those in PYTHONPATH.",
)


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="add versions, settings, each op and each patch",
    )
    parser.add_argument("--json", action="store_true", help="print all the facts as JSON")
    arguments = parser.parse_args(argv)
    found = _find()
    if arguments.json:
        print(json.dumps(found, indent=2))
        return 0
    rest = _details(found) if arguments.verbose else ["For the details, add --verbose or -v."]
    print("\n".join(map(_as_text, [*_summary(found), *rest])))
    return 0


def _find() -> dict[str, Any]:
    activation.activate()
    obstacle = _obstacle()
    with _plugins_switched_off() if obstacle is _DISABLED else contextlib.nullcontext():
        plugins = activation.load_all()
        surveys = survey(plugins)
    unpatched = unpatched_assigners(surveys)
    verdicts = []
    for each, live in zip(surveys, plugins):
        needs = needs_of(live.plugin) if live.plugin else []
        if verdict := judge(each, needs, obstacle, unpatched):
            verdicts.append(verdict)
    not_covered = uncovered(surveys, verdicts, obstacle, unpatched)
    found = status()
    found["verdicts"] = [verdict._asdict() for verdict in verdicts]
    found["not_covered"] = [verdict._asdict() for verdict in not_covered]
    if found["active"]:
        found["plugins"] = [each.plugin for each in surveys]
    if obstacle is _NO_HOOK:
        found["problems"].append(
            f"{_NO_HOOK.why}. "
            "Install it into this environment with pip, or add `import tritonsafe` to the program."
        )
    return found


def _obstacle() -> Obstacle | None:
    if activation.plugins is None:
        return _DISABLED
    if not _startup.has_hook_run:
        return _NO_HOOK
    return _RAISES if _settings.current.on_repair == "raise" else None


@contextlib.contextmanager
def _plugins_switched_off() -> Iterator[None]:
    """Loads them meanwhile, since only they can say which frameworks are installed."""
    names = (entry.name for entry in discovery.entries("tritonsafe.plugins"))
    os.environ["TRITONSAFE_DISABLE"] = ",".join(names)
    with log.muted():
        activation.activate()
    yield
    activation.deactivate()
    os.environ["TRITONSAFE_DISABLE"] = "1"
    _settings.reload()


def _as_text(line: str) -> str:
    """Errors and versions come from other people's code, and may hold terminal escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def _summary(found: dict[str, Any]) -> Iterator[str]:
    for verdict in found["verdicts"] + found["not_covered"]:
        yield f"{_title(verdict['framework'], verdict['packages'])}: {verdict['verdict']}"
        yield from (f"  {reason}" for reason in verdict["reasons"])
        if verdict["action"]:
            yield f"  To do: {verdict['action']}"
    if found["active"] and not found["plugins"]:
        yield "No plugin was found, so no framework is protected."
        yield "  To do: Install tritonsafe into this environment with pip."
    elif not found["verdicts"] and not found["not_covered"]:
        yield "No framework that has a plugin was found."
        yield "  To do: Guard any other code with `tritonsafe run train.py`."
    yield ""
    yield from _ONLY_THE_PATH
    yield from (f"problem: {problem}" for problem in found["problems"])
    judged = {verdict["framework"] for verdict in found["verdicts"]}
    for plugin in found["plugins"]:
        if plugin["name"] not in judged and (problem := plugin["problem"] or plugin["advice"]):
            yield f"problem: plugin {plugin['name']}: {problem}"
    yield f"device: {found['device']}; {_kernels(found)}"


def _title(framework: str, packages: dict[str, str | None]) -> str:
    versions = {name: version for name, version in packages.items() if version}
    if own := versions.get(framework.replace("-", "_")):
        return f"{framework} {own}"
    others = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{framework} ({others})" if others else framework


def _kernels(found: dict[str, Any]) -> str:
    if found["settings"]["backend"] == "torch":
        return "no kernels, because TRITONSAFE_BACKEND is torch"
    problems = [
        candidate["problem"]
        for candidates in found["ops"].values()
        for candidate in candidates
        if candidate["name"] == "triton"
    ]
    reasons = list(filter(None, problems))
    if not reasons:
        return "every op has a kernel"
    if len(reasons) < len(problems):
        count = f"{len(problems) - len(reasons)} of {len(problems)}"
        return f"kernels for {count} ops, because {reasons[0]}"
    if found["device"] == "cpu":
        return "the torch paths run, since kernels need a GPU"
    return f"no kernels, because {found['advice'] or reasons[0]}"


def _details(found: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{name} {version or 'absent'}" for name, version in found["versions"].items())
    yield "settings: " + ", ".join(
        f"{name}={','.join(value) if isinstance(value, tuple) else value}"
        for name, value in found["settings"].items()
        if value not in (None, ())
    )
    if found["advice"]:
        yield found["advice"]

    yield from ("", "ops, each with its implementations in order of preference")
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
        verdict = ", ".join(["has a kernel", *notes] if "triton" in usable else notes)
        order = ", ".join(usable) or "torch in plugins; direct calls raise"
        yield f"  {op:<14} {verdict:<14} {order}"
    yield from (f"  [{number}] {reason}" for reason, number in reasons.items())

    yield ""
    yield "plugins" if found["active"] else "plugins: none, because TRITONSAFE_DISABLE is set"
    for plugin in found["plugins"]:
        present = [patch for patch in plugin["patches"] if patch["state"] != "absent"]
        headline = plugin["problem"] or ("" if present else "not found on Python's path")
        yield f"  {plugin['name']}: {headline}".rstrip()
        for patch in present:
            tier = f", in the {patch['tier']} tier" if patch["tier"] else ""
            yield f"    {patch['state']:<8} {patch['target']}{tier}"
            yield f"             {patch['detail'] or patch['reason']}"
        if plugin["advice"]:
            yield f"    to mend: {plugin['advice']}"

"""One release in a fresh process, for `add_release.py`.

It notes the code that the plugin meets in the scenes, and finds its traits with the probes. It then
takes that code for known, and compares the scenes with stock's.
"""

from __future__ import annotations

import ast
import contextlib
import fnmatch
import importlib
import inspect
import json
import runpy
import sys
from pathlib import Path
from typing import Any, Callable, NamedTuple
from unittest import mock

import torch

import tritonsafe
from releases import Refusal, definitions, locate, parsed
from tritonsafe._code import changes
from tritonsafe._patches.runner import recognition, recognizer, running
from tritonsafe._patches.runner.call import CPU, Call, device_of
from tritonsafe._patches.runner.implementation import Implementation
from tritonsafe._patches.runner.recognizer import KnownCode
from tritonsafe._patches.usage import FAILED, Usage

#: The equality scenes of each package, as cases of the tests' scenarios.
SCENES: dict[str, list[str]] = {}

#: Those of the fused assigners, whose kernels run as PTX. They need Triton and gcc.
FUSED_SCENES: dict[str, str] = {}

for _path in Path(__file__).resolve().parents[1].glob("tests/plugins/*/release_scenes.py"):
    _tables = runpy.run_path(str(_path))
    SCENES.update(_tables["SCENES"])
    FUSED_SCENES.update(_tables.get("FUSED_SCENES", {}))


def on_a_gpu() -> Any:
    from support import simulated_gpu

    return simulated_gpu.running("sm_80", holds_inputs=True)


def cases_in(text: str) -> dict[str, Callable[[], Any]]:
    from support import scenario

    module, _, patterns = text.partition(":")
    scope = vars(scenario.load(module))
    names = (name for x in patterns.split() for name in fnmatch.filter(scope, f"case_{x}"))
    return {name[5:]: scope[name] for name in names}


def cases_of(package: str) -> dict[str, Callable[[], Any]]:
    found = {name: case for text in SCENES[package] for name, case in cases_in(text).items()}
    is_mmdet_2 = package == "mmdet" and importlib.import_module(package).__version__[0] == "2"
    if package in FUSED_SCENES and not is_mmdet_2:
        found.update({name: on_a_gpu()(x) for name, x in cases_in(FUSED_SCENES[package]).items()})
    return found


def outcome(case: Callable[[], Any]) -> Any:
    torch.manual_seed(0)
    try:
        return case(), torch.rand(1)
    except Exception as error:
        return repr(error)


class Use(NamedTuple):
    """An implementation, and a call that it was offered."""

    implementation: Implementation[Any]
    call: Call
    known: KnownCode


def uses_in(cases: dict[str, Callable[[], Any]]) -> list[Use]:
    """One for each version of the code that the scenes call. A scene's own fork is left out."""
    found: dict[Any, Use] = {}

    def note(runner: running.Runner[Any], call: Call, stock: Any = None, **_: Any) -> Any:
        is_the_scenes_own = type(call.owner).__module__.startswith("plugins.")
        for each in () if is_the_scenes_own else runner.implementations:
            known = each.recognizer.known
            if known and each.suits(call, device_of(call.tensors())):
                installed = each.recognizer.installed(call).values()
                functions = (getattr(x, "__func__", x) for x in installed)
                found.setdefault((each, type(call.owner), *functions), Use(each, call, known))
        return (stock or call.stock)()

    with mock.patch.object(running.Runner, "run", note):
        for case in cases.values():
            outcome(case)
    return list(found.values())


def learn(use: Use) -> list[tuple[str, str, Any]]:
    """Takes its code for known, in this process. A function's helpers show once it is known."""
    while True:
        recognizer.fingerprints.cache_clear()
        use.call.surveys.clear()
        survey = use.implementation.recognizer.survey_with_borrowed(use.call)
        if not survey.unknown:
            return survey.seen
        for name, found, _ in survey.seen:
            if found.startswith("none: "):
                raise Refusal(f"{name} has no fingerprint, because {found[6:]}")
            use.known.rows().setdefault(name, {}).setdefault(found, {})


def find_rules(use: Use) -> tuple[recognizer.RuleSet, str | None]:
    if not use.implementation.is_fused:
        return recognition.find_rules(use.implementation, use.call, CPU)
    with on_a_gpu():
        return recognition.find_rules(use.implementation, use.call, torch.device("cuda", 0))


def place_of(function: Any, root: Path) -> tuple[str, str] | None:
    """Its file within `root`, and its qualname."""
    path = Path(function.__globals__["__file__"])
    return (
        (path.relative_to(root).as_posix(), function.__qualname__) if root in path.parents else None
    )


def graft(function: Any, file: Path, scratch: Path) -> None:
    """Gives `function` the code that it has in `file`, and its module whatever else it lacks."""
    scope, node = function.__globals__, definitions(file)[function.__qualname__]

    def executed(node: ast.stmt, into: dict[str, Any]) -> dict[str, Any]:
        scratch.write_text(f"from __future__ import annotations\n{ast.unparse(node)}", "utf-8")  # type: ignore[attr-defined,unused-ignore]
        path = scratch.rename(scratch.with_name(f"graft{len(list(scratch.parent.iterdir()))}.py"))
        exec(compile(path.read_bytes(), str(path), "exec"), scope, into)
        return into

    for other in parsed(file):
        if isinstance(other, ast.Assign) and isinstance(other.value, ast.Constant):
            executed(other, scope)
        elif (
            isinstance(other, (ast.Import, ast.ImportFrom))
            or getattr(other, "name", "__name__") not in scope
        ):
            with contextlib.suppress(Exception):  # it needs its own release, and may not be used
                scope.update({**executed(other, {}), **scope})
    node.decorator_list, holder = [], ast.parse("class Holder: pass").body[0]
    holder.body = [node]  # type: ignore[attr-defined]
    new = vars(executed(holder, {})["Holder"])[node.name]
    function.__code__, function.__defaults__ = new.__code__, new.__defaults__
    function.__kwdefaults__ = new.__kwdefaults__


def grafted(
    cases: dict[str, Callable[[], Any]], root: Path, release: Path
) -> dict[Any, str | None]:
    """For the place of each function: its file in the release, or None if that lacks it."""
    seen = [x for use in uses_in(cases) for _, _, x in learn(use) if inspect.isfunction(x)]
    tritonsafe.deactivate()
    files = {}
    for stock in seen:
        if place := place_of(stock, root):
            home: Any = sys.modules[stock.__globals__["__name__"]]
            for name in stock.__qualname__.split("."):
                home = vars(home)[name]
            (function,) = changes.functions_of(home, stock.__name__)
            files[place] = file = locate(release, *place)
            if file:
                graft(function, release / file, Path.cwd() / "graft.py")
    tritonsafe.activate()
    return files


def examine(
    cases: dict[str, Callable[[], Any]],
    root: Path,
    files: dict[Any, str | None],
    refusals: list[str],
) -> list[Any]:
    """A row for each function that the scenes meet. Those of a table that fails are marked."""
    from support.compare import assert_same

    found: list[dict[str, Any]] = []
    tables, refused, ran = set(), set(), set()
    # The fused ones come last, since they may decline a trait that the others find.
    for use in sorted(uses_in(cases), key=lambda use: use.implementation.is_fused):
        implementation = use.implementation
        seen, table = learn(use), use.known.table
        places = [place_of(x, root) if inspect.isfunction(x) else None for _, _, x in seen]
        if any(x in files and not files[x] for x in places):
            continue
        if implementation.is_fused and not list(implementation.topk_sizes(use.call)):
            continue
        rules, reason = find_rules(use)
        if reason:
            what = f"{implementation.function.__name__} for {type(use.call.owner).__name__}"
            refusals.append(f"no rule set passes the probes of {table}, with {what}: {reason}")
            refused.add(table)
            rules = {}
        else:
            tables.add(table)
        for (name, hashed, x), place in zip(seen, places):
            traits = sorted(rules[name]) if name in rules else None
            if traits is not None:
                use.known.rows()[name][hashed]["traits"] = traits
            if not inspect.isfunction(x) and places[0]:  # a constant of the target's module
                place = places[0][0], name
            if place:
                file, qualname = files.get(place) or place[0], place[1]
                row = {"table": table, "name": name, "fingerprint": hashed, "traits": traits}
                found.append({**row, "file": file, "qualname": qualname})
    if not (found or refusals):
        raise Refusal("no patch suits it, so the scenes reached none of tritonsafe's code")

    found = [{**row, "is_refused": row["table"] in refused} for row in found]

    def run_fast(implementation: Any, state: Any, stock: Any = running.run_fast) -> Any:
        result = stock(implementation, state)
        if result is not FAILED:
            ran.add(implementation.recognizer.known.table)
        return result

    for name, case in cases.items():
        with mock.patch.object(Usage, "how_to_run", lambda _: "stock"):
            if isinstance(expected := outcome(case), str):  # it uses what this release lacks
                continue
        with mock.patch.object(running, "run_fast", run_fast):
            try:
                assert_same(outcome(case), expected, name)
            except AssertionError as error:
                raise Refusal(f"the scenes {name} differ from stock's: {error}") from None
    if tables - ran:
        raise Refusal(f"tritonsafe's code took no scene of {', '.join(sorted(tables - ran))}")
    return found


def main(way: str, package: str, release: str, output: str) -> None:
    """It writes nothing if the code cannot run here, and else what it found or why it refuses."""
    cases = cases_of(package)
    root = Path(str(importlib.import_module(package).__file__)).parents[1]
    found: list[Any] = []
    refusals: list[str] = []
    try:
        found = examine(
            cases, root, grafted(cases, root, Path(release)) if way == "graft" else {}, refusals
        )
    except Refusal as error:
        refusals.append(str(error))
    Path(output).write_text(json.dumps([found, refusals]), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Finding out what would become of the patches that are still waiting for their modules.

Each framework is imported in a child process of its own, because an import can replace stdout,
crash, or change what another framework finds. Nothing is kept for the next time, since an import
depends on more than the files that could be checked for changes.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import itertools
import os
import pkgutil
import sys
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Iterator, Sequence

from tritonsafe._boot import OUR_PACKAGES
from tritonsafe._cli.children import Outcome, call_each
from tritonsafe._code import changes
from tritonsafe._errors import summary
from tritonsafe._patches import activation
from tritonsafe._patches.expect import expect
from tritonsafe._patches.lifecycle import LivePatch, LivePlugin
from tritonsafe._patches.structure import Sites, is_users
from tritonsafe._patches.substitute import Substitute, example_of
from tritonsafe._status import plugin_status

_NOT_DICTS = "it takes targets that are not dicts, and those calls are not rescued"


@dataclass
class Survey:
    #: The plugin's entry in `status()`. No patch is waiting: those with no module are `"absent"`.
    plugin: dict[str, Any]
    #: The codebase's packages that are installed, with their versions where known.
    packages: dict[str, str | None] = field(default_factory=dict)
    #: The targets that this release does not have at all.
    missing: list[str] = field(default_factory=list)
    #: By target, where the installed code is not what the plugin knows.
    why_not_fast: dict[str, str] = field(default_factory=dict)
    why_not_rescued: dict[str, str] = field(default_factory=dict)


def module_of(patch: dict[str, Any]) -> str:
    return str(patch["target"].partition(":")[0])


def package_of(patch: dict[str, Any]) -> str:
    return module_of(patch).partition(".")[0]


def _spec(package: str) -> importlib.machinery.ModuleSpec | None:
    try:
        return importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None


def exists(module: str) -> bool:
    """`find_spec` would import the parents."""
    top, *rest = module.split(".")
    spec = _spec(top)
    if spec is None or not rest:
        return spec is not None
    paths = [os.path.join(folder, *rest) for folder in spec.submodule_search_locations or ()]
    return any(os.path.isdir(path) or os.path.isfile(f"{path}.py") for path in paths)


def _installed(live: LivePlugin) -> list[str]:
    """A package with the plugin's name is the codebase, even if all its modules have moved.

    Any other, such as `model`, must have a module that the plugin names.
    """
    named = live.name.replace("-", "_")
    packages = {patch: patch.module.partition(".")[0] for patch in live.patches}
    there = {package for patch, package in packages.items() if exists(patch.module)}
    if named not in packages.values():
        whole = {package for patch, package in packages.items() if patch.qualname == "*"}
        return sorted(there) if whole <= there else []
    # A bare folder, such as the clone of a project, has a spec with no origin.
    return [named] if named in there or getattr(_spec(named), "origin", None) else []


def recorded_version(package: str) -> str | None:
    """Only a record beside the package counts, since a checkout may hide an installed copy."""
    folders = getattr(_spec(package), "submodule_search_locations", None) or ()
    path = [os.path.dirname(folder) for folder in folders]
    return next(
        (d.version for d in importlib.metadata.distributions(name=package, path=path)), None
    )


def _modules_in(folder: Path, package: str = "") -> Iterator[tuple[str, str]]:
    """The names and places of those in its packages. Any other may be a script, not to be run."""
    for _, name, is_package in pkgutil.iter_modules([str(folder)]):
        if is_package and name not in OUR_PACKAGES:
            yield from _modules_in(folder / name, f"{package}{name}.")
        elif package:
            yield package + name, os.path.abspath(folder / name)


def users_modules() -> Iterator[tuple[str, str]]:
    """The name and place of each module in a package that is on the path, but not installed."""
    for folder in map(Path, sys.path):
        if folder.is_dir() and is_users(str(folder)):
            yield from _modules_in(folder)


def _search_path(live: LivePlugin) -> bool:
    """Whether the plugin's code may be here. Its structure is looked for, and nothing imported."""
    structure = live.plugin and live.plugin.structure
    if not structure:
        return True
    if isinstance(structure, Sites):
        for name, place in users_modules():
            live.found(structure, name, place)
        return bool(live.patches)
    for folder in filter(Path.is_dir, map(Path, sys.path)):
        others = pkgutil.iter_modules([str(folder)]) if is_users(str(folder)) else ()
        for name in (structure.module, *(module.name for module in others)):
            if structure.is_at(place := os.path.abspath(folder.joinpath(*name.split(".")))):
                live.found(structure, name, place)
                return True
    return False


def _to_import(live: LivePlugin) -> list[str]:
    # Only its check can tell whose a whole package is, even when that patch is disabled.
    unknown = {x.module for x in live.patches if x.state == "waiting" or x.qualname == "*"}
    return sorted(filter(exists, unknown))


def survey(plugins: Sequence[LivePlugin]) -> list[Survey]:
    """It forks, so it must come before anything that asks for a GPU."""
    here = list(filter(_search_path, plugins))
    packages = {live: {x: recorded_version(x) for x in _installed(live)} for live in here}
    present = {live: _to_import(live) for live in plugins}
    # The framework with the most modules is likely to take longest, so it starts first.
    in_order = sorted(filter(present.get, here), key=lambda live: -len(present[live]))
    outcomes = call_each({x: partial(_in_child, x.name, packages[x], present[x]) for x in in_order})
    return [
        _completed(live, packages.get(live, {}), present[live], outcomes.get(live, Outcome()))
        for live in plugins
    ]


def _completed(
    live: LivePlugin, packages: dict[str, str | None], present: list[str], outcome: Outcome
) -> Survey:
    if outcome.value:
        fields, errors = outcome.value
        found = Survey(**fields)
    else:
        found = Survey(plugin_status(live), packages)
        errors = dict.fromkeys(present, outcome.problem) if outcome.problem else {}
    for patch in found.plugin["patches"]:
        module = module_of(patch)
        if module in errors and patch["state"] != "disabled":
            patch.update(state="broken", detail=f"its module cannot be imported: {errors[module]}")
        elif patch["state"] == "waiting" and module in present:
            patch.update(state="skipped", detail="the project is not the one that the plugin knows")
        elif patch["state"] == "waiting":
            patch.update(state="absent", detail=f"there is no module {module}")
        if not exists(module) and module not in sys.modules:
            found.missing.append(patch["target"])
    return found


def _import(module: str, errors: dict[str, str]) -> None:
    """From the top, because a package that failed leaves some of its modules in `sys.modules`."""
    for name in itertools.accumulate(module.split("."), "{}.{}".format):
        if name not in errors:
            try:
                importlib.import_module(name)
                continue
            except (Exception, SystemExit) as error:
                errors[name] = summary(error)
        errors[module] = errors[name]
        return


def _import_copies(
    plugins: list[LivePlugin], known: list[LivePatch], errors: dict[str, str]
) -> None:
    """An import can find more of a plugin's code, as YOLOv5's `utils.segment` has a loss too."""
    tried = {patch.module for patch in known}
    while new := {module for live in plugins for module in _to_import(live)} - tried:
        tried |= new
        for module in sorted(new):
            _import(module, errors)


def _reads_objects(live: LivePatch) -> bool:
    """Whether it is a matcher that reads `target.boxes`. Its patch takes only `target["boxes"]`."""
    return expect(uses="linear_sum_assignment boxes")(live.functions[-1]) is None


def _is_anothers(patch: Any, module: str) -> bool:
    return module not in sys.modules or bool(patch.check and patch.check(sys.modules[module]))


def _find_tier(live: LivePatch, found: Survey) -> None:
    """Without waiting for a call. A built-in patch may give several examples."""
    make, target = getattr(live.patch, "substitute", None), live.patch.target
    if make is None or live.state != "applied":
        return
    if live.place and _reads_objects(live):
        live.detail = found.why_not_rescued[target] = _NOT_DICTS
        return
    try:
        made = make(changes.stock_copy(live.functions[-1]))
        for each in made if isinstance(made, list) else [made]:
            example = example_of(each) if isinstance(each, Substitute) else each
            if reason := example.why_not_fast():
                live.detail = f"the stock code runs while it fits, because {reason}"
            if reason and not example.is_only_a_rescue:
                found.why_not_fast[target] = reason
                if gap := example.why_not_rescued():
                    found.why_not_rescued[target] = gap
        live.usage.tier = "rescue" if live.detail else "fast"
    except Exception as error:
        live.detail = f"its tier shows only in a run: an example raised {summary(error)}"
        if live.place:  # it was found by its structure, so no plugin's author has tried it
            gap = f"it may not be rescued, because a test call raised {summary(error)}"
            found.why_not_rescued[target] = gap


def _in_child(name: str, packages: dict[str, Any], modules: list[str]) -> tuple[Any, Any]:
    """The fields of a `Survey`, and the error of each module that cannot be imported."""
    activation.activate()
    errors: dict[str, str] = {}
    plugins = [x for x in activation.load_all() if x.name == name and _search_path(x)]
    patches = [patch for live in plugins for patch in live.patches]
    # A whole package goes first. If it is another project's, no more of that project is run.
    whole = {patch.module: patch for patch in patches if patch.qualname == "*"}
    for module in sorted(modules, key=lambda module: module not in whole):
        _import(module, errors)
        if module in whole and whole[module].state != "applied":
            if module != name and whole[module].state != "failed":
                packages = {} if _is_anothers(whole[module].patch, module) else packages
            break
    else:
        _import_copies(plugins, patches, errors)
    patches = [patch for live in plugins for patch in live.patches]
    found = Survey({}, packages, [live.patch.target for live in patches if live.is_missing])
    for patch in patches:
        _find_tier(patch, found)
    for package in packages:
        if version := getattr(sys.modules.get(package), "__version__", None):
            packages[package] = str(version)
    found.plugin = plugin_status(plugins[0])
    return asdict(found), errors

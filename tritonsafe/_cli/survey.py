"""Finding out what would become of the patches that are still waiting for their modules.

Those are imported in a child process, because importing a framework can replace stdout, install
crash handlers, or crash.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from tritonsafe._errors import summary
from tritonsafe._patches import activation
from tritonsafe._status import status

_TIMEOUT_SECONDS = 300


def _exists(module: str) -> bool:
    """`find_spec` would import the parents."""
    top, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return False
    if spec is None or not rest:
        return spec is not None
    paths = [os.path.join(folder, *rest) for folder in spec.submodule_search_locations or ()]
    return any(os.path.isdir(path) or os.path.isfile(f"{path}.py") for path in paths)


def _module(patch: dict[str, Any]) -> str:
    return str(patch["target"].partition(":")[0])


def completed(plugin: dict[str, Any]) -> dict[str, Any]:
    """A plugin's status, in which no patch is waiting: those with no module are `"absent"`."""
    waiting = {_module(patch) for patch in plugin["patches"] if patch["state"] == "waiting"}
    present = sorted(filter(_exists, waiting))
    errors = {}
    if present:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "status.json")
            request = json.dumps([sys.path, path, plugin["name"], present])
            try:
                command = [sys.executable, "-m", __name__, request]
                subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS)
                with open(path, encoding="utf-8") as file:
                    plugin, errors = json.load(file)
            except (subprocess.SubprocessError, OSError) as error:
                errors = dict.fromkeys(present, f"the process ended with {type(error).__name__}")
    for patch in plugin["patches"]:
        module = _module(patch)
        if module in errors:
            patch.update(state="broken", detail=f"its module cannot be imported: {errors[module]}")
        elif patch["state"] == "waiting" and module in present:
            patch.update(state="skipped", detail="the project is not the one that the plugin knows")
        elif patch["state"] == "waiting":
            patch.update(state="absent", detail=f"there is no module {module}")
    return plugin


def _in_child(search_path: list[str], output: str, name: str, modules: list[str]) -> None:
    sys.path[:] = search_path
    activation.activate()
    errors = {}
    patches = [p for live in activation.plugins or () if live.name == name for p in live.patches]
    # A whole package goes first. If it is another project's, no more of that project is run.
    whole = {patch.module: patch for patch in patches if patch.qualname == "*"}
    for module in sorted(modules, key=lambda module: module not in whole):
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            errors[module] = summary(error)
        if module in whole and whole[module].state != "applied":
            break
    for patch in patches:
        patch.find_tier()
    plugin = next(plugin for plugin in status()["plugins"] if plugin["name"] == name)
    with open(output, "w", encoding="utf-8") as file:
        json.dump([plugin, errors], file)


if __name__ == "__main__":
    _in_child(*json.loads(sys.argv[1]))

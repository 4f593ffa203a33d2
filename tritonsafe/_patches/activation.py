"""Switching the plugins and the guard on and off. It loads with torch, so it defers what it can."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import sys
import threading
from typing import Any, Callable, Iterable, Iterator

from tritonsafe import _boot, _settings
from tritonsafe._code import changes, discovery
from tritonsafe._patches.lifecycle import LivePatch, LivePlugin
from tritonsafe._patches.plugins import LazyPlugin, Plugin
from tritonsafe._reporting import log

_LISTED = 5

#: None while inactive.
plugins: list[LivePlugin] | None = None

# Held only to claim the work: importing under a lock could deadlock with another thread's import.
_lock = threading.Lock()


def activate() -> None:
    """Read the settings again, and apply the plugins and `TRITONSAFE_GUARD` if need be.

    Once tritonsafe is installed this happens by itself, when torch is first imported.
    """
    global plugins
    _boot.activates_with_torch = False
    _warn(_settings.reload())
    disabled = _settings.current.disable
    if isinstance(disabled, bool):
        return
    if plugins is None:
        _prepare_last_words()
    if _settings.current.guard or os.environ.get(_boot.RUN_ROOT):
        from tritonsafe._guard import switch

        switch.start()
    with _lock:
        if plugins is not None:
            return
        plugins = found = []
    for entry in discovery.entries("tritonsafe.plugins"):
        found.append(LivePlugin(entry.name, entry.module, disabled, _collect_logs, _announce))
        log.image_finders.append(functools.partial(_images_by, found[-1]))
        # The plugin's own package may be what is importing torch, and not be ready.
        package = entry.module.partition(".")[0]
        _boot.when_loaded((package,), functools.partial(_start, entry, found[-1], found))
    if plugins is not found:  # another thread has deactivated meanwhile
        for plugin in found:
            plugin.stop("disabled", "by deactivate()")
    _warn(unknown_disabled_names())


def _start(entry: discovery.Entry, live: LivePlugin, among: list[LivePlugin]) -> None:
    if plugins is not among:
        return
    try:
        declared = entry.load()
        if not isinstance(declared, (Plugin, LazyPlugin)):
            raise TypeError(f"expected a tritonsafe.Plugin, got {type(declared).__name__}")
    except (Exception, SystemExit) as error:
        _boot.reraise_interruption(error)
        live.fail_to_load(error)
    else:
        live.start(declared)


def load_all() -> list[LivePlugin]:
    """The plugins, each with its patches, whether or not its codebase has been imported."""
    for live in plugins or ():
        live.load()
    return plugins or []


def _collect_logs() -> None:
    """In the order of the entry points, whichever codebase was imported first."""
    loaded = [live.plugin for live in plugins or () if live.plugin and not live.is_disabled]
    writers = (plugin.log for plugin in loaded if plugin.log)
    log.framework_logs[:] = dict.fromkeys(writers)  # a fork may share its original's


def _images_by(live: LivePlugin, boxes: float) -> Iterable[tuple[str, int]]:
    """Every plugin is asked, since a renamed copy of its codebase has batches of the same form."""
    if live.is_disabled:
        return ()
    live.load()
    return live.plugin.images(boxes) if live.plugin and live.plugin.images else ()


def of_imported_codebases() -> Iterator[Plugin]:
    """The plugins that may know this process's data sets, even if they are switched off."""
    for declared in _declared():
        if isinstance(declared, Plugin):
            yield declared
        elif any(module in sys.modules for module in declared.modules):
            yield from _if_it_loads(declared.load, Plugin)


@functools.lru_cache(maxsize=None)
def _declared() -> list[Plugin | LazyPlugin]:
    entries = discovery.entries("tritonsafe.plugins")
    return [x for entry in entries for x in _if_it_loads(entry.load, (Plugin, LazyPlugin))]


def _if_it_loads(load: Callable[[], object], kind: type | tuple[type, ...]) -> list[Any]:
    """The one that is loaded, or none. Activation reports the fault."""
    try:
        loaded = load()
    except (Exception, SystemExit) as error:
        _boot.reraise_interruption(error)
        return []
    return [loaded] if isinstance(loaded, kind) else []


def _prepare_last_words() -> None:
    """Exit handlers run in reverse, so this one follows those of the frameworks."""
    try:
        folder = os.getcwd()
    except FileNotFoundError:  # it has been deleted
        folder = os.curdir
    atexit.register(_at_exit, list(getattr(sys, "argv", None) or [""]), folder)
    if "IPython" in sys.modules:
        from tritonsafe._guard import last_words

        last_words.watch_cells()


def _at_exit(argv: list[str], folder: str) -> None:
    # After Ctrl-C, an import here would make Python forget to exit by that signal.
    if isinstance(getattr(sys, "last_value", None), Exception):
        with contextlib.suppress(ImportError, MemoryError):  # it would hide the real traceback
            from tritonsafe._guard import last_words

            last_words.at_exit(argv, folder)


def _announce(running: LivePatch) -> None:
    """The one line that says what is protected. torch's own plugin protects nothing."""
    name = running.plugin.name
    if name == "torch" or plugins is None or not getattr(running.patch, "announces", True):
        return
    if not (log.may_inform() and log.is_new("announcement")):
        return
    applied = [x for plugin in plugins for x in plugin.patches if x.state == "applied"]
    own = (x for x in (running, *applied) if x.plugin is running.plugin)
    protected = (x.module if x.qualname == "*" else x.qualname.partition(".")[0] for x in own)
    names = list(dict.fromkeys(protected))
    listed = ", ".join(names[:_LISTED])
    if len(names) > _LISTED:
        listed += f" and {len(names) - _LISTED} more"
    line = f"version {_boot.__version__} is protecting {name} ({listed})"
    others = dict.fromkeys(x.plugin.name for x in applied if x.plugin.name not in (name, "torch"))
    if others:
        line += f", and also {', '.join(others)}"
    log.inform(f"{line}. TRITONSAFE_QUIET=1 hides this line.")


def deactivate() -> None:
    """Give every patched or guarded function its stock code back, and patch no more."""
    from tritonsafe._dispatch import backward
    from tritonsafe._guard import last_words, switch
    from tritonsafe._guard.empty_step import hooks as empty_step_hooks

    global plugins
    _boot.activates_with_torch = False
    with _lock:
        stopping, plugins = plugins or [], None
    for plugin in stopping:
        plugin.stop("disabled", "by deactivate()")
    log.image_finders.clear()
    log.framework_logs.clear()
    switch.stop()
    atexit.unregister(_at_exit)
    last_words.unwatch_cells()
    empty_step_hooks.forget()
    changes.undo_all()
    backward.reset()


def unknown_disabled_names() -> list[str]:
    disabled = _settings.current.disable
    if plugins is None or isinstance(disabled, bool):
        return []
    known = {plugin.name.lower() for plugin in plugins}
    choices = ", ".join(sorted(known))
    if not known.issuperset(disabled):
        load_all()
    known.update(name for plugin in plugins for patch in plugin.patches for name in patch.names)
    # A patch of any other package may yet be found by its structure.
    packages = {patch.module.partition(".")[0] for plugin in plugins for patch in plugin.patches}
    known.update(x for x in disabled if ":" in x and re.split("[.:]", x)[0] not in packages)
    return [
        f"TRITONSAFE_DISABLE names {name!r}, which is not a plugin or a patch; expected 1, or a "
        f"comma list of plugins ({choices}) or of patches as `tritonsafe status -v` lists them"
        for name in disabled
        if name not in known
    ]


def _warn(problems: list[str]) -> None:
    for problem in problems:
        log.warn_once(problem, problem)

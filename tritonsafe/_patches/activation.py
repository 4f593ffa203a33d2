"""Switching the plugins and the guard on and off."""

from __future__ import annotations

import functools
import threading

from tritonsafe import _boot, _settings
from tritonsafe._code import changes, discovery
from tritonsafe._errors import summary
from tritonsafe._guard import last_words, switch
from tritonsafe._guard.empty_step import hooks as empty_step_hooks
from tritonsafe._patches.announcement import announce
from tritonsafe._patches.lifecycle import LivePatch, LivePlugin
from tritonsafe._patches.types import Plugin
from tritonsafe._reporting import images, log
from tritonsafe_kernels.errors import reraise_interruption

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
    if _settings.current.disable is True:
        return
    last_words.start()
    switch.start()
    with _lock:
        if plugins is not None:
            return
        plugins = found = []
    for entry in discovery.entries("tritonsafe.plugins"):
        found.append(LivePlugin(entry.name))
        # The plugin's own package may be what is importing torch, and not be ready.
        package = entry.module.partition(".")[0]
        _boot.when_loaded((package,), functools.partial(_load, entry, found[-1], found))
    if plugins is not found:  # another thread has deactivated meanwhile
        for plugin in found:
            plugin.stop("disabled", "by deactivate()")
    _warn(unknown_disabled_names())


def _load(entry: discovery.Entry, live: LivePlugin, among: list[LivePlugin]) -> None:
    disabled = _settings.current.disable
    if plugins is not among or isinstance(disabled, bool):
        return
    try:
        plugin = entry.load()
        if not isinstance(plugin, Plugin):
            raise TypeError(f"expected a tritonsafe.Plugin, got {type(plugin).__name__}")
    except (Exception, SystemExit) as error:
        reraise_interruption(error)
        if entry.name.lower() not in disabled:
            live.fail(f"loading {entry.module} raised {summary(error)}")
    else:
        if plugin.name.lower() not in disabled:
            images.finders += filter(None, [plugin.images])
            log.framework_logs += filter(None, [plugin.log])
        live.start(plugin, disabled, _announce)


def _announce(running: LivePatch) -> None:
    """torch's own plugin runs in every program that has a DataLoader, and protects nothing."""
    protected = {
        plugin.name: [
            patch.module if patch.qualname == "*" else patch.qualname.partition(".")[0]
            for patch in sorted(plugin.patches, key=lambda patch: patch is not running)
            if patch.state == "applied"
        ]
        for plugin in plugins or ()
        if plugin.name != "torch"
    }
    if running.plugin.name in protected:
        announce(running.plugin.name, protected)


def deactivate() -> None:
    """Give every patched or guarded function its stock code back, and patch no more."""
    global plugins
    _boot.activates_with_torch = False
    with _lock:
        stopping, plugins = plugins or [], None
    for plugin in stopping:
        plugin.stop("disabled", "by deactivate()")
    images.finders.clear()
    log.framework_logs.clear()
    switch.stop()
    last_words.stop()
    empty_step_hooks.forget()
    changes.undo_all()


def unknown_disabled_names() -> list[str]:
    disabled = _settings.current.disable
    if plugins is None or isinstance(disabled, bool):
        return []
    known = {plugin.name.lower() for plugin in plugins}
    choices = ", ".join(sorted(known))
    known.update(name for plugin in plugins for patch in plugin.patches for name in patch.names)
    return [
        f"TRITONSAFE_DISABLE names {name!r}, which is not a plugin or a patch; expected 1, or a "
        f"comma list of plugins ({choices}) or of patches as `tritonsafe status -v` lists them"
        for name in disabled
        if name not in known
    ]


def _warn(problems: list[str]) -> None:
    for problem in problems:
        log.warn_once(problem, problem)

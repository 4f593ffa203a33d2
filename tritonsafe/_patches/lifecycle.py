"""A plugin and its patches, from waiting for their modules to being undone."""

from __future__ import annotations

import ast
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Callable

from tritonsafe import _boot
from tritonsafe._code import changes
from tritonsafe._errors import Mismatch, summary
from tritonsafe._guard import modules
from tritonsafe._guard.api import guard_each
from tritonsafe._patches import hooks, selection
from tritonsafe._patches.replacing import Replacing
from tritonsafe._patches.tiers.recognition import why_not_fast, why_not_rescued
from tritonsafe._patches.types import Fuse, Intercept, Patch, Plugin, Replace
from tritonsafe._patches.usage import Usage
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import reraise_interruption


class LivePatch:
    def __init__(self, patch: Patch, plugin: LivePlugin) -> None:
        self.patch, self.plugin = patch, plugin
        self.module, _, self.qualname = patch.target.partition(":")
        #: waiting, applied, skipped, disabled or failed.
        self.state, self.detail = "waiting", f"{self.module} has not been imported"
        has_tiers = getattr(patch, "substitute", None) is not None
        self.usage = Usage(patch.target, getattr(patch, "under_compile", "stock"), has_tiers)
        #: Its module has no such function or class. A class without the method has been changed.
        self.is_missing = False
        #: From `find_tier`, for code that should have had the fast tier.
        self.why_not_fast: str | None = None
        self.why_not_rescued: str | None = None
        self._functions: list[FunctionType] = []

    @property
    def names(self) -> set[str]:
        """What `TRITONSAFE_DISABLE` may call it."""
        return {self.plugin.name.lower(), self.qualname.lower(), self.patch.target.lower()}

    def start(self) -> None:
        _boot.watch(self.module, self._on_import)

    def stop(self, state: str, detail: str) -> None:
        _boot.unwatch(self.module, self._on_import)
        if self.qualname == "*":
            modules.release(self.module)
        while self._functions:
            changes.undo(self._functions.pop(), self.plugin.name)
        self.state, self.detail = state, detail

    def find_tier(self) -> None:
        """Without waiting for a call. It runs the probes, so only the command does this."""
        make = getattr(self.patch, "substitute", None)
        if make is None or self.state != "applied":
            return
        try:
            example = make(changes.stock_copy(self._functions[-1]))
            reason = why_not_fast(example)
            if reason and not example.tolerance:
                self.why_not_fast, self.why_not_rescued = reason, why_not_rescued(example)
        except Exception as error:
            reraise_interruption(error)
            self.detail = f"its tier shows only in a run: an example raised {summary(error)}"
            return
        self.usage.tier = "rescue" if reason else "fast"
        if reason:
            self.detail = f"the stock code runs while it fits, because {reason}"

    def _on_import(self, module: ModuleType) -> None:
        try:
            if self.qualname == "*":
                self._guard_whole(module)
            else:
                self._apply(self._find(module))
            self.state, self.detail = "applied", ""
            if self.qualname == "*":  # the guard counts no calls, and the package is now running
                self.usage.begin()
        except Mismatch as mismatch:
            self.state, self.detail = "skipped", str(mismatch)
        except Exception as error:
            reraise_interruption(error)
            self.plugin.fail(f"patching {self.patch.target} raised {summary(error)}")

    def _guard_whole(self, module: ModuleType) -> None:
        check = getattr(self.patch, "check", None)
        if check and (reason := check(module)):
            raise Mismatch(reason)
        modules.claim(module)

    def _find(self, module: ModuleType) -> Any:
        """An inherited method is not found: it belongs to other classes too."""
        found: Any = module
        self.is_missing = self.qualname.partition(".")[0] not in getattr(module, "__dict__", {})
        for name in self.qualname.split("."):
            found = getattr(found, "__dict__", {}).get(name)
            if found is None:
                raise Mismatch(f"{self.module} has no {self.qualname}")
        return found

    def _apply(self, target: Any) -> None:
        patch: Any = self.patch
        owner = self.plugin.name
        functions = changes.functions_of(target, self.qualname.split(".")[-1])
        is_class = isinstance(target, type)
        if not functions or (is_class and isinstance(patch, (Replace, Intercept, Fuse))):
            raise Mismatch("it is not a Python function")
        if all(function in self._functions for function in functions):
            return
        if patch.check and (
            reason := patch.check(target if is_class else changes.stock_copy(functions[0]))
        ):
            raise Mismatch(reason)

        if isinstance(patch, Replace):
            changes.replace(
                functions[0],
                owner,
                lambda stock: Replacing(stock, patch.replacement, self.usage),
            )
        elif isinstance(patch, (Intercept, Fuse)):
            changes.intercept(functions[0], owner, self._select)
        elif len(reasons := guard_each(functions, owner)) == len(functions):
            raise Mismatch(reasons[0])
        self._functions += functions

    def _select(self, definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
        patch = self.patch
        if isinstance(patch, Intercept):
            return [
                (node, hooks.Intercepting(handler, self.usage))
                for text, handler in patch.handlers.items()
                for node in selection.occurrences(definition, text)
            ]
        assert isinstance(patch, Fuse)
        pair: list[changes.Hook] = [
            hooks.Deferring(self.usage),
            hooks.Fusing(patch.fused, self.usage),
        ]
        found = selection.producer_consumer_pairs(definition, patch.producer, patch.consumer)
        return [chosen for nodes in found for chosen in zip(nodes, pair)]


class LivePlugin:
    def __init__(self, name: str) -> None:
        self.name = name
        self.plugin: Plugin | None = None
        self.patches: list[LivePatch] = []
        self.fault: str | None = None

    def start(
        self, plugin: Plugin, disabled: tuple[str, ...], on_first_call: Callable[[LivePatch], None]
    ) -> None:
        self.name, self.plugin = plugin.name, plugin
        self.patches = [LivePatch(patch, self) for patch in plugin.patches]
        for patch in self.patches:
            if patch.names & set(disabled):
                patch.stop("disabled", "by TRITONSAFE_DISABLE")
            elif self.fault is None:
                patch.usage.on_first_call = partial(on_first_call, patch)
                patch.start()

    def stop(self, state: str, detail: str) -> None:
        for patch in self.patches:
            patch.stop(state, detail)

    def fail(self, fault: str) -> None:
        """Its patches may rely on each other, so all of them go."""
        self.fault = fault
        self.stop("failed", "the plugin failed, and its patches were undone")
        log.warn(f"plugin {self.name} is off, because {fault}")

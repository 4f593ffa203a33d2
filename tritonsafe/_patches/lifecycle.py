"""A plugin and its patches, from waiting for their modules to being undone."""

from __future__ import annotations

import threading
from dataclasses import replace
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Callable

from tritonsafe import _boot
from tritonsafe._code import changes
from tritonsafe._errors import Mismatch, summary
from tritonsafe._patches.plugins import LazyPlugin, Plugin
from tritonsafe._patches.structure import Search, Sites, Structure, places_of
from tritonsafe._patches.types import Guard, InPieces, Patch, Replace
from tritonsafe._reporting import log

if TYPE_CHECKING:  # this module loads with torch, and what runs a patch loads with the patch
    from tritonsafe._patches.usage import Usage

#: They give way to another plugin's, which a release that patches more must not switch off.
_built_in: dict[FunctionType, list[LivePatch]] = {}

# Held only to claim work: importing under a lock could deadlock with another thread's import.
_claiming = threading.Lock()


class LivePatch:
    """One patch in this process."""

    def __init__(self, patch: Patch, plugin: LivePlugin, place: str = "", usual: str = "") -> None:
        """One that was found by structure has its module's `place`, and its `usual` target."""
        self.patch, self.plugin, self.place = patch, plugin, place
        self.module, _, self.qualname = patch.target.partition(":")
        #: What `TRITONSAFE_DISABLE` may call it.
        self.names = {name.lower() for name in (plugin.name, self.qualname, patch.target, usual)}
        #: waiting, applied, skipped, disabled or failed.
        self.state, self.detail = "waiting", f"{self.module} has not been imported"
        #: Its module has no such function or class. A class without the method has been changed.
        self.is_missing = False
        self.functions: list[FunctionType] = []
        if self.names.intersection(plugin.disabled):
            self.state, self.detail = "disabled", "by TRITONSAFE_DISABLE"

    @cached_property
    def usage(self) -> Usage:
        from tritonsafe._patches.usage import Usage

        new = Usage(self.patch.target, self.patch, partial(self.plugin.on_first_call, self))
        kept: Usage = vars(self).setdefault("usage", new)  # in one step, since threads may race
        return kept

    def start(self) -> None:
        if self.state == "waiting":
            _boot.watch(self.module, self._on_import)

    def stop(self, state: str, detail: str) -> None:
        _boot.unwatch(self.module, self._on_import)
        if self.qualname == "*" and self.state == "applied":
            from tritonsafe._guard import modules

            modules.release(self.module)
        while self.functions:
            function = self.functions.pop()
            changes.undo(function, self.plugin.name)
            if self in _built_in.get(function, ()):
                del _built_in[function]
        self.state, self.detail = state, detail

    def _on_import(self, module: ModuleType) -> None:
        if self.place and self.place not in places_of(module):  # another has taken its name
            return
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
            _boot.reraise_interruption(error)
            self.plugin.fail(f"patching {self.patch.target} raised {summary(error)}")

    def _guard_whole(self, module: ModuleType) -> None:
        from tritonsafe._guard import modules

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
        if not functions or (is_class and not isinstance(patch, Guard)):
            raise Mismatch("it is not a Python function")
        if all(function in self.functions for function in functions):
            return
        if patch.check and (
            reason := patch.check(target if is_class else changes.stock_copy(functions[0]))
        ):
            raise Mismatch(reason)

        is_claim = not isinstance(patch, Guard)
        rivals = _built_in.pop(functions[0], []) if is_claim and not self.plugin.is_built_in else []
        for rival in rivals:
            rival.stop("skipped", f"plugin {owner} has already patched it")
        try:
            self._change(functions)
        except Exception:
            for rival in rivals:
                rival.state = "waiting"
                rival.start()
            raise
        self.functions += functions
        if is_claim and self.plugin.is_built_in:
            _built_in.setdefault(functions[0], []).append(self)

    def _change(self, functions: list[FunctionType]) -> None:
        patch: Any = self.patch
        owner = self.plugin.name
        if isinstance(patch, Guard):
            from tritonsafe._guard.api import guard_each

            if len(reasons := guard_each(functions, owner)) == len(functions):
                raise Mismatch(reasons[0])
        elif isinstance(patch, Replace):
            waits = self.module.startswith("torch.") and patch.under_compile == "stock"
            make = self._replacing
            changes.replace(functions[0], owner, partial(_OnFirstCall, make) if waits else make)
        elif isinstance(patch, InPieces):
            if reason := patch.why_not_for(changes.stock_copy(functions[0])):
                raise Mismatch(reason)
            changes.replace(functions[0], owner, self._replacing)
        else:
            from tritonsafe._patches import hooks

            changes.intercept(functions[0], owner, partial(hooks.select, patch, self.usage))

    def _replacing(self, stock: FunctionType) -> changes.Hook:
        from tritonsafe._patches.replacing import Replacing

        patch: Any = self.patch
        if isinstance(patch, InPieces):
            from tritonsafe._patches.pieces.in_pieces import Piecewise

            return Replacing(stock, Piecewise(patch, stock), self.usage)
        return Replacing(stock, patch.replacement, self.usage)


class _OnFirstCall:
    """Every process patches torch's own functions, and most never call them."""

    def __init__(self, make: changes.Wrapper, stock: FunctionType) -> None:
        self.make, self.stock = make, stock
        self.hook: changes.Hook | None = None

    def __reduce__(self) -> Any:
        return {}.get, (None, self.stock)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.hook = self.hook or self.make(self.stock)
        except Exception as error:  # as when tritonsafe has been upgraded under a running job
            _boot.reraise_interruption(error)
            self.hook = self.stock
            log.warn(f"{self.stock.__qualname__} is not patched, because of {summary(error)}")
        return self.hook(*args, **kwargs)


class LivePlugin:
    """One entry point in this process. A lazy plugin has no patches until it has been loaded.

    Args:
        on_load: is called once it has its `plugin`.
        on_first_call: is given each patch as that first runs.
    """

    def __init__(
        self,
        name: str,
        module: str,
        disabled: tuple[str, ...],
        on_load: Callable[[], None],
        on_first_call: Callable[[LivePatch], None],
    ) -> None:
        self.name, self.module, self.disabled = name, module, disabled
        self.on_load, self.on_first_call = on_load, on_first_call
        self.is_built_in = module.startswith(("tritonsafe.", "tritonsafe_plugins."))
        self.plugin: Plugin | None = None
        self.patches: list[LivePatch] = []
        self.fault: str | None = None
        self._lazy: LazyPlugin | None = None
        self._search: Search | None = None
        #: Modules that have the structure's usual name, and are another project's.
        self._namesakes: set[str] = set()

    @property
    def is_disabled(self) -> bool:
        return self.name.lower() in self.disabled

    def start(self, declared: Plugin | LazyPlugin) -> None:
        self.name = declared.name
        if isinstance(declared, Plugin):
            self._take(declared)
        else:
            self._lazy = declared
            for module in () if self.is_disabled else declared.modules:
                if self._lazy:  # or an earlier one has loaded it
                    _boot.watch_early(module, self.load)
        if declared.structure and not self.is_disabled:
            self._search = Search(declared.structure, partial(self.found, declared.structure))
            self._search.start()

    def load(self) -> None:
        """Loads a lazy plugin, if that is still to be done."""
        lazy = self._lazy
        if lazy is None:
            return
        try:
            plugin = lazy.load()
            if not isinstance(plugin, Plugin):
                raise TypeError(f"expected a tritonsafe.Plugin, got {type(plugin).__name__}")
        except (Exception, SystemExit) as error:
            _boot.reraise_interruption(error)
            self.fail_to_load(error)
            return
        with _claiming:  # two threads may have imported it, or one may have deactivated
            is_first, self._lazy = self._lazy is lazy, None
        if is_first:
            for module in lazy.modules:
                _boot.unwatch_early(module, self.load)
            self._take(plugin)

    def _take(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.patches = [LivePatch(patch, self) for patch in plugin.patches]
        self.on_load()
        if plugin.structure is None:
            for patch in self.patches:
                patch.start()
        self._skip_namesakes()

    def found(self, structure: Structure | Sites, name: str, place: str | None) -> None:
        """Module `name` has the structure at `place`. Start its patches, and those beside it."""
        if place is None:
            self._namesakes.add(name)
            self._skip_namesakes()
            return
        self._namesakes.discard(name)
        self.load()
        is_known = any((patch.module, patch.place) == (name, place) for patch in self.patches)
        if self.plugin is None or self.fault or is_known:
            return
        if isinstance(structure, Sites):
            new = [LivePatch(patch, self, place) for patch in structure.in_module(name, place)]
            self.patches += new
            self.plugin = replace(self.plugin, patches=[live.patch for live in self.patches])
        else:
            new = []
            for patch in self.plugin.patches:
                target, there = structure.moved(patch.target, name, place)
                new.append(LivePatch(replace(patch, target=target), self, there, patch.target))
            self.patches = [*(patch for patch in self.patches if patch.place), *new]
        for live in new:
            live.start()

    def _skip_namesakes(self) -> None:
        structure = self.plugin and self.plugin.structure
        if not isinstance(structure, Structure):
            return
        lack = f"has no {structure.function} that mentions {structure.mentions}"
        for live in self.patches:
            if live.module in self._namesakes and live.state == "waiting" and not live.place:
                live.state = "skipped"
                live.detail = f"it is another project's: its {live.module} {lack}"

    def stop(self, state: str, detail: str) -> None:
        lazy, self._lazy = self._lazy, None
        for module in lazy.modules if lazy else ():
            _boot.unwatch_early(module, self.load)
        if self._search:
            self._search.stop()
        for patch in self.patches:
            patch.stop(state, detail)

    def fail_to_load(self, error: BaseException) -> None:
        if self.is_disabled:
            self.stop("disabled", "by TRITONSAFE_DISABLE")
        else:
            self.fail(f"loading {self.module} raised {summary(error)}")

    def fail(self, fault: str) -> None:
        """Its patches may rely on each other, so all of them go."""
        self.fault = fault
        self.stop("failed", "the plugin failed, and its patches were undone")
        log.warn(f"plugin {self.name} is off, because {fault}")

"""What an entry point names: the patches for one codebase. docs/plugins.md is the guide."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Callable, Hashable, Iterable, NamedTuple, Sequence

from tritonsafe._patches.structure import Sites, Structure
from tritonsafe._patches.types import Fuse, Guard, InPieces, Intercept, Patch, Replace


class Labels(NamedTuple):
    """What a data set's own lists say of one sample. This is not yet stable."""

    name: str
    #: `(n,)` class ids, one for each object.
    classes: Any
    #: `(n, 4 or more)`, in the data set's own format, if it has them.
    boxes: Any = None
    pixels: int = 0
    #: Only samples of one group can share a batch.
    group: Hashable = None


#: From an index in a data set to that sample's labels.
LabelReader = Callable[[int], Labels]


@dataclass(frozen=True)
class Plugin:
    """The patches for one codebase: the object that a `tritonsafe.plugins` entry point names.

    `tritonsafe status` takes the codebase to be installed if the package called `name` is there. If
    no target is in such a package, it looks for the targets' modules, unless the check of a
    `"name:*"` guard disowns them.

    Args:
        diagnose: returns advice on a broken installation, which `status` shows, or None.
        images: names the image at fault in a rescue or a label warning. Given a number of boxes, it
            returns `(name, count)` for each image of the running batch that has about that many.
            `math.inf` asks for the fullest. Any plugin may be asked, so return nothing if your
            codebase is not running. Its errors are ignored.
        log: writes a `logging.LogRecord` to the codebase's own log. Return true if that shows on
            the terminal, and the message will not go to stderr too. Its errors are ignored.
        needs: the patches that must be applied for `status` to say "protected"; by default, all.
            Each entry is a target, its qualname, or a tuple of those of which one is enough. A None
            in the tuple allows a release that has none of them, but not one that has the class
            without the method. A patch that is left out counts only if it is switched off or its
            module cannot be imported. So leave out one that only observes, or whose check finds
            that the fault is mended.
        structure: a `Structure`, for code that has no fixed module name. The patches wait for a
            module that has it, and their targets move with that: if `utils` is found as
            `vendor.yolo.utils`, then `models.yolo` is `vendor.yolo.models.yolo`. So use qualnames
            in `needs`, and qualnames or the usual targets in `TRITONSAFE_DISABLE`.
        labels: given a data set, it returns a function from an index to that sample's `Labels`,
            or None for a data set that is not the codebase's. It must load no sample. The note on
            a failing batch and the drill both use it. This is not yet stable.
        names: the same, for the sample's name alone. It is asked before every sample is loaded, so
            it must be quick, and have no effect. This is not yet stable.
    """

    name: str
    patches: Sequence[Patch]
    diagnose: Callable[[], str | None] | None = None
    images: Callable[[float], Iterable[tuple[str, int]]] | None = None
    log: Callable[[logging.LogRecord], bool] | None = None
    needs: Sequence[str | tuple[str | None, ...]] | None = None
    structure: Structure | Sites | None = None
    labels: Callable[[Any], LabelReader | None] | None = None
    names: Callable[[Any], Callable[[int], str] | None] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.-]+", self.name):
            raise ValueError(f"name must be letters, digits, '.', '_' and '-', got {self.name!r}")
        object.__setattr__(self, "patches", tuple(self.patches))
        for patch in self.patches:
            if not isinstance(patch, (Guard, Replace, Intercept, Fuse, InPieces)):
                kinds = "Guard, Replace, Intercept, Fuse or InPieces"
                raise TypeError(f"patches must be {kinds}, got {patch!r}")
        known = {None, *(name for patch in self.patches for name in names_of(patch.target))}
        for need in needs_of(self):
            if not (any(need) and known.issuperset(need)):
                raise ValueError(f"needs must name the targets of patches, got {need!r}")
        if not isinstance(self.structure, (Structure, Sites, type(None))):
            raise TypeError(f"structure must be a Structure, got {self.structure!r}")

    def for_fork(self, package: str, of: str | None = None) -> Plugin:
        """The same protection for a copy of the package `of`, which is imported as `package`.

        `package` may be nested, as in `"vendor.mmdet"`. By default `of` is the package of the first
        patch. The patches of any other are left out, and so are `diagnose` and `structure`.
        If `log`, `labels` or `names` is a `partial` with a `package`, it is given the new one.
        """
        packages = [re.split("[.:]", patch.target)[0] for patch in self.patches]
        original = of or next(iter(packages), "")
        if original not in packages:
            raise ValueError(f"of must be one of {sorted(set(packages))}, got {of!r}")

        def moved(target: Any) -> Any:
            return target and re.sub(rf"^{original}(?=[.:])(?=.*:)", lambda _: package, target)

        def rebound(hook: Any) -> Any:
            is_bound = isinstance(hook, partial) and hook.keywords.get("package") == original
            return partial(hook, package=package) if is_bound else hook

        own = [patch for patch, home in zip(self.patches, packages) if home == original]
        names = {name for patch in own for name in names_of(patch.target)}
        needs = [[x for x in need if x is None or x in names] for need in needs_of(self)]
        return Plugin(
            package,
            [replace(patch, target=moved(patch.target)) for patch in own],
            images=self.images,
            log=rebound(self.log),
            needs=[tuple(map(moved, need)) for need in needs if any(need)],
            labels=rebound(self.labels),
            names=rebound(self.names),
        )


@dataclass(frozen=True)
class LazyPlugin:
    """A plugin whose code is imported only once its codebase is. An entry point may name this.

    Args:
        name: that of the plugin.
        load: imports the plugin, and returns it.
        modules: it is loaded just before any of these, or any module within one, is executed.
            So `load` must not import them.
        structure: or once a module is found that has this, the plugin's own `structure`.
    """

    name: str
    load: Callable[[], Plugin]
    modules: Sequence[str] = ()
    structure: Structure | Sites | None = None

    def for_fork(self, package: str, of: str | None = None) -> LazyPlugin:
        """As `Plugin.for_fork`."""
        load = lru_cache(maxsize=None)(lambda: self.load().for_fork(package, of))
        return LazyPlugin(package, load, modules=[package])


def names_of(target: str) -> set[str]:
    return {target, target.partition(":")[2]}


def needs_of(plugin: Plugin) -> list[tuple[str | None, ...]]:
    """Its `needs`, each as a tuple of alternatives."""
    needs = [patch.target for patch in plugin.patches] if plugin.needs is None else plugin.needs
    return [(need,) if isinstance(need, str) else tuple(need) for need in needs]

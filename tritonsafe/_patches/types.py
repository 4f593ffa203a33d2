"""What a plugin is made of. docs/plugins.md is the guide."""

from __future__ import annotations

import functools
import inspect
import logging
import re
from dataclasses import dataclass, replace
from typing import (
    Any,
    Callable,
    ClassVar,
    Iterable,
    Literal,
    Mapping,
    NamedTuple,
    Sequence,
    get_args,
)

from tritonsafe._code import discovery
from tritonsafe._errors import parse
from tritonsafe._patches.expect import Check, Sites, Structure

#: What `torch.compile` does with a patch: leave it out, break the graph to run it, or trace it.
UnderCompile = Literal["stock", "break", "trace"]


@dataclass(frozen=True)
class Later:
    """The function at `"module:qualname"`, given `options` first. It is imported when needed."""

    path: str
    options: tuple[Any, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return loaded(self)(*args, **kwargs)


def loaded(function: Any) -> Any:
    if not isinstance(function, Later):
        return function
    found = discovery.load(*function.path.split(":"))
    return functools.partial(found, *function.options) if function.options else found


@dataclass(frozen=True)
class Patch:
    #: `"module:qualname"`. The patch is applied whenever that module has been imported.
    target: str
    #: What goes wrong without the patch, for `tritonsafe status`.
    reason: str

    #: Whether its first call shows that the codebase is running, and so is worth the log's line.
    _is_announced: ClassVar[bool] = True

    def __post_init__(self) -> None:
        form = r"[\w.]+:([\w.]+|\*)" if isinstance(self, Guard) else r"[\w.]+:[\w.]+"
        if not isinstance(self.target, str) or not re.fullmatch(form, self.target):
            raise ValueError(f"target must be 'module:qualname', got {self.target!r}")
        for name in ("check", "substitute", "need", "replacement", "fused"):
            value = getattr(self, name, callable)
            if not callable(value) and not (
                name in ("check", "substitute", "need") and value is None
            ):
                raise TypeError(f"{name} must be callable, got {value!r}")
        if (way := getattr(self, "under_compile", "stock")) not in get_args(UnderCompile):
            raise ValueError(f"under_compile must be one of {get_args(UnderCompile)}, got {way!r}")


def _require_expressions(*texts: str) -> None:
    for text in texts:
        try:
            parse(text, mode="eval")
        except (SyntaxError, TypeError):
            raise ValueError(f"expected the text of a Python expression, got {text!r}") from None


@dataclass(frozen=True)
class Guard(Patch):
    """Put a function or class under the guard.

    The target `"name:*"` is a whole module, or a package with all that is imported from it, and its
    `check` is given the module. What that has guarded stays so until `deactivate()`, even if the
    plugin fails.
    """

    check: Check | None = None


@dataclass(frozen=True)
class Replace(Patch):
    """Run `replacement(stock, *arguments)` in a function's place.

    It is given every argument, with defaults filled in, and by position where that is allowed.
    Generators cannot be replaced.

    If it raises, the stock code takes over. If it had already called `stock` once, with the
    caller's own arguments, that call's result is used. After any other call of `stock`, or after
    changing a tensor argument in place, the error reaches the caller with a note, because running
    the stock code again would be wrong. Changes to other objects are not seen.

    To stop the run on purpose, give the error to `add_note`, or `raise` it in the plugin's own
    package. The second does not work for the types that mean a bug: ArithmeticError,
    AssertionError, AttributeError, ImportError, LookupError, NameError, NotImplementedError and
    TypeError.

    Args:
        check: given the stock function, it returns a reason to skip the patch, or None.
        under_compile: what `torch.compile` runs. `"stock"` is the stock code. `"break"` is the
            patch, outside the graph; under `fullgraph=True` it is the stock code, with one warning.
            `"trace"` is the patch, traced like the code around it and not counted in `status`;
            before torch 2.4 it acts as `"break"`.
        substitute: given the stock function, it returns a `Substitute` with typical settings.
            `tritonsafe status` has no call to go by, so it asks that one for the patch's tier.
    """

    replacement: Callable[..., Any]
    check: Check | None = None
    under_compile: UnderCompile = "stock"
    substitute: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Intercept(Patch):
    """Pass the values of some of a function's expressions through handlers.

    `handlers` maps an expression's text to a function from its value to the value to use, as in
    `{"loss.mean": handler}`. The patch is skipped unless each expression occurs. A handler can stop
    the run on purpose, as the replacement of a `Replace` can.
    """

    handlers: Mapping[str, Callable[[Any], Any]]
    check: Check | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_expressions(*self.handlers)


@dataclass(frozen=True)
class Fuse(Patch):
    """Turn `y = producer(*args)` and then `consumer(y)` into `fused(producer, consumer, *args)`.

    `producer` and `consumer` are the texts of the two callables. The patch is skipped unless
    nothing else reads `y`. `fused` returns NotImplemented to leave a call to the stock code.

    Either callable may be wrapped in `retry_if_cuda_oom`. Any other wrapper might read `y`, so it
    must be part of the callable's text. `under_compile` and `substitute` are as for `Replace`.
    """

    producer: str
    consumer: str
    fused: Callable[..., Any]
    check: Check | None = None
    under_compile: UnderCompile = "stock"
    substitute: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_expressions(self.producer, self.consumer)


class Diagonals(Fuse):
    """A `Fuse` for each `consumer(f(a, b))` where `f` has `producer` in its name. It is not public.

    `f` may also return a pair, of which only the first is read.
    """


class Split(NamedTuple):
    """One word of `InPieces.split`."""

    name: str
    key: str | None
    axis: int
    chooser: str | None


def parameters_of(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


@dataclass(frozen=True)
class InPieces(Patch):
    """When a function does not fit in memory, run it on some of its rows at a time.

    It must keep no state, and treat each row on its own, which is checked at each rescue. The
    patch is skipped if the function lacks a parameter that `split` or `need` names.

    Args:
        split: the parameters that have a row for each object, between spaces. `masks:1` has them on
            axis 1, `target.masks` is one key of a dict, and `masks[index]` is a table that `index`
            chooses from.
        need: the function's peak in bytes, from those of its parameters that this one names.
        advice: what the user can change if the result itself does not fit.
        least: the fewest rows for a piece, or a function that finds that from the stock function.
    """

    split: str
    need: Callable[..., float] | None = None
    advice: str = ""
    check: Check | None = None
    least: int | Callable[[Any], int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.splits()

    def splits(self) -> list[Split]:
        words = self.split.split() if isinstance(self.split, str) else []
        found = [re.fullmatch(r"(\w+)(?:\[(\w+)]|(?:\.(\w+))?(?::(\d))?)", x) for x in words]
        if not (found and all(found)):
            raise ValueError(f"split must name parameters, as 'masks boxes', got {self.split!r}")
        return [Split(x[1], x[3], int(x[4] or 0), x[2]) for x in found if x]

    def why_not_for(self, function: Any) -> str | None:
        named = {name for x in self.splits() for name in (x.name, x.chooser) if name}
        named.update(parameters_of(self.need) if self.need else ())
        missing = sorted(named.difference(parameters_of(function)))
        return f"it has no parameter {', '.join(missing)}" if missing else None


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
    """

    name: str
    patches: Sequence[Patch]
    diagnose: Callable[[], str | None] | None = None
    images: Callable[[float], Iterable[tuple[str, int]]] | None = None
    log: Callable[[logging.LogRecord], bool] | None = None
    needs: Sequence[str | tuple[str | None, ...]] | None = None
    structure: Structure | Sites | None = None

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
        """
        packages = [re.split("[.:]", patch.target)[0] for patch in self.patches]
        original = of or next(iter(packages), "")
        if original not in packages:
            raise ValueError(f"of must be one of {sorted(set(packages))}, got {of!r}")

        def moved(target: Any) -> Any:
            return target and re.sub(rf"^{original}(?=[.:])(?=.*:)", lambda _: package, target)

        own = [patch for patch, home in zip(self.patches, packages) if home == original]
        names = {name for patch in own for name in names_of(patch.target)}
        needs = [[x for x in need if x is None or x in names] for need in needs_of(self)]
        log = self.log
        if isinstance(log, Later) and log.options == (original,):
            log = Later(log.path, (package,))
        patches = [replace(patch, target=moved(patch.target)) for patch in own]
        kept = [tuple(map(moved, need)) for need in needs if any(need)]
        return Plugin(package, patches, images=self.images, log=log, needs=kept)


def names_of(target: str) -> set[str]:
    return {target, target.partition(":")[2]}


def needs_of(plugin: Plugin) -> list[tuple[str | None, ...]]:
    """Its `needs`, each as a tuple of alternatives."""
    needs = [patch.target for patch in plugin.patches] if plugin.needs is None else plugin.needs
    return [(need,) if isinstance(need, str) else tuple(need) for need in needs]

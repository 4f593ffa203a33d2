"""What every Python process loads at start-up: the import watcher, and a few shared constants.

It imports only what Python already has. It is one module, because a package of two would add 0.3 ms
to every process.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

    Callback = Callable[[ModuleType], None]

__version__ = "0.1.0"

OUR_PACKAGES = ("tritonsafe", "tritonsafe_kernels", "tritonsafe_plugins", "tritonsafe_bench")

#: The values that switch an environment variable on.
TRUE = ("1", "true", "yes", "on")

#: Set by `tritonsafe run` for itself and its children: the source trees to guard, one a line.
RUN_ROOT = "_TRITONSAFE_RUN_ROOT"
#: Likewise, the packages that its program starts in, between spaces.
RUN_PACKAGES = "_TRITONSAFE_RUN_PACKAGES"
#: Set by `tritonsafe drill` for its job: the scratch folder.
DRILL = "_TRITONSAFE_DRILL"

#: Whether importing torch is to activate the plugins. Calling `(de)activate` clears it.
activates_with_torch = False

#: The modules that define ops. The package fills it in, since it holds the table of public names.
op_modules: "list[str]" = []

#: The modules that the guard or a drill has imported while Python was starting.
loaded_for_the_guard: "set[str]" = set()

#: Each is told of a module's name and its parent's folders, before that is searched for.
scouts: "list[Callable[[str, Any], None]]" = []

_callbacks: "dict[str, list[Callback]]" = {}
_early_callbacks: "dict[str, list[Callable[[], None]]]" = {}
_adjusters: "list[Callable[[ModuleSpec], None]]" = []
_searching: "set[str]" = set()  # Python holds its global import lock around each search


def watch(name: str, callback: "Callback") -> None:
    """Call `callback(module)` whenever module `name` has been executed, and now if it has been."""
    _callbacks.setdefault(name, []).append(callback)
    _Watcher.install()

    def catch_up() -> None:
        module = sys.modules.get(name)
        if module is not None and callback in _callbacks.get(name, ()):
            _call_without_raising(callback, module)

    if not _after_execution(name, catch_up):
        catch_up()


def unwatch(name: str, callback: "Callback") -> None:
    remaining = [other for other in _callbacks.pop(name, ()) if other != callback]
    if remaining:
        _callbacks[name] = remaining


def watch_early(name: str, callback: "Callable[[], None]") -> None:
    """Call `callback()` before module `name` or any within it is executed, and now if one has been.

    The parent is not enough, since some programs stand in for a package's slow `__init__.py`.
    """
    _early_callbacks.setdefault(name, []).append(callback)
    _Watcher.install()
    if name in sys.modules:
        _call_without_raising(callback)


def unwatch_early(name: str, callback: "Callable[[], None]") -> None:
    remaining = [other for other in _early_callbacks.pop(name, ()) if other != callback]
    if remaining:
        _early_callbacks[name] = remaining


def _early_callbacks_for(name: str) -> "list[Callable[[], None]]":
    found: list[Callable[[], None]] = []
    while name:
        found += _early_callbacks.get(name, ())
        name = name.rpartition(".")[0]
    return found


def adjust_specs(adjuster: "Callable[[ModuleSpec], None]") -> None:
    """Let `adjuster` change the spec of every module that is imported from now on."""
    if adjuster not in _adjusters:
        _adjusters.append(adjuster)
    _Watcher.install()


def stop_adjusting(adjuster: "Callable[[ModuleSpec], None]") -> None:
    if adjuster in _adjusters:
        _adjusters.remove(adjuster)


def when_loaded(packages: "tuple[str, ...]", callback: "Callable[[], None]") -> None:
    """Call `callback` as soon as no module of `packages` is half executed."""
    for name in [name for name in list(sys.modules) if name.startswith(packages)]:
        if name.partition(".")[0] in packages and _after_execution(
            name, lambda: when_loaded(packages, callback)
        ):
            return
    _call_without_raising(callback)


def _after_execution(name: str, callback: "Callable[[], None]") -> bool:
    """If module `name` is being executed, arrange a call for when that ends, and return True."""
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if not getattr(spec, "_initializing", False):
        return False
    _observe(spec, callback)
    return bool(spec._initializing)  # another thread may just have finished


def _observe(spec: "Any", callback: "Callable[[], None]") -> None:
    """Where there is no loader to wrap, what is left to observe is importlib clearing a flag."""
    before: Any = type(spec)

    class Observed(before):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: object) -> None:
            before.__setattr__(self, attribute, value)
            if attribute == "_initializing" and not value:
                object.__setattr__(self, "__class__", type(self).__base__)
                callback()

    spec.__class__ = Observed


def _notify(name: str, module: "Any") -> None:
    for callback in list(_callbacks.get(name, ())):
        _call_without_raising(callback, module)


def _call_without_raising(callback: "Callable[..., None]", *args: object) -> None:
    """A fault of ours must not fail the user's import. A scout that has one is not asked again."""
    try:
        callback(*args)
    except Exception as error:
        reraise_interruption(error)
        scouts[:] = [scout for scout in scouts if scout != callback]
        write_to_stderr(f"tritonsafe: carrying on after an internal error: {error!r}\n")


def write_to_stderr(text: str) -> None:
    """A stream that is closed, full or missing loses the message, and the run goes on."""
    stream: Any = sys.stderr
    is_original = stream is sys.__stderr__
    try:
        stream.flush()
        if is_original:  # text left in its buffer would change the exit status
            os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))
        else:
            stream.write(text)
            stream.flush()
    except (AttributeError, OSError, ValueError) as error:
        reraise_interruption(error)


def reraise_interruption(error: BaseException) -> None:
    """For the modules that load with torch. The real one is loaded by the first error."""
    from tritonsafe_kernels import errors

    errors.reraise_interruption(error)


class _Watcher:
    """A finder that lets the other finders do the finding."""

    @classmethod
    def install(cls) -> None:
        if cls not in sys.meta_path:
            sys.meta_path.insert(0, cls)

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name in _searching:
            return None
        for scout in list(scouts):
            _call_without_raising(scout, name, path)
        is_watched = name in _callbacks or _early_callbacks_for(name)
        if not (is_watched or _adjusters):
            return None
        _searching.add(name)
        try:
            for finder in list(sys.meta_path):
                if not hasattr(finder, "find_spec"):
                    continue
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    break
            else:
                return None
        finally:
            _searching.discard(name)
        for adjuster in _adjusters:
            _call_without_raising(adjuster, spec)
        if is_watched and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(name, spec.loader)  # type: ignore[assignment]
        elif name in _callbacks and spec.loader is None:  # a folder with no __init__.py
            _observe(spec, lambda: _notify(name, sys.modules.get(name)))
        return spec


class _Loader:
    """Stands in for a module's loader until the module is executed."""

    def __init__(self, name: str, loader: "Any") -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, attribute: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), attribute)

    def exec_module(self, module: "Any") -> None:
        if getattr(module.__spec__, "loader", None) is self:
            module.__loader__ = module.__spec__.loader = self._loader
        for callback in _early_callbacks_for(self._name):
            _call_without_raising(callback)
        self._loader.exec_module(module)
        _notify(self._name, module)

    # A module's warnings pass over frames with such a name, and so point at its importer.
    exec_module.__code__ = exec_module.__code__.replace(
        co_filename="<tritonsafe importlib._bootstrap>"
    )

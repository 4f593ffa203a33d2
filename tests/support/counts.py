"""What ran in a scenario's case. A name that nothing could count is an error, and not a zero."""

import functools
import re
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]

#: How `status` begins the detail of a patch that has declined a call.
DECLINED = "some calls ran the stock code"


class Counts(dict):
    """How often each of these ran. It holds only those that did.

    - `Matcher.__call__`: a patch, by its target's qualname.
    - `match_boxes/tiled`: an op's implementation.
    - `repaired nms`: a repair, by its op.
    - `ptx claim_kernel`: a kernel, on the simulated GPU.
    - `declined: ...`: a patch's reason for leaving a call to stock. It counts once, when it is new.
    """

    def __init__(self, counts, listed=()):
        """`listed` has the names that the scenario's own `status` gave, such as a fork's patches."""
        super().__init__(counts)
        self._listed = frozenset(listed)

    def __missing__(self, name):
        if name not in self._listed and name not in _known_names():
            raise KeyError(f"no patch, implementation, repair or kernel is named {name!r}")
        return 0

    def starting_with(self, *prefixes):
        """The names that ran, of those that have one of these beginnings."""
        for prefix in prefixes:
            if not any(name.startswith(prefix) for name in (*self, *self._listed, *_known_names())):
                raise KeyError(f"no name that is counted starts with {prefix!r}")
        return [name for name in self if name.startswith(prefixes)]


@functools.lru_cache(maxsize=None)
def _known_names():
    """They are found in the tests' own process, so they serve for a stock run too."""
    import tritonsafe

    status = tritonsafe.status()
    targets = [patch["target"] for plugin in status["plugins"] for patch in plugin["patches"]]
    qualnames = {target.partition(":")[2] for target in targets}
    source = _source_in("tritonsafe") + _source_in("plugins")

    names = set(qualnames)
    for op, implementations in status["ops"].items():
        names.update(f"{op}/{x['name']}" for x in implementations)

    # No table lists the repairs. One is named by a string in the source, or after its target.
    for word in re.findall(r'"(\w+)"', source):
        names.update([f"repaired {word}", f"repaired numpy.{word}"])
    names.update(f"repaired {name.rpartition('.')[2]}" for name in qualnames)

    kernels = re.findall(r"^def (\w+_kernel)\(", _source_in("kernels"), re.MULTILINE)
    names.update(f"ptx {kernel}" for kernel in kernels)
    if DECLINED in source:
        names.add("declined")
    return names


def _source_in(folder):
    return "".join(path.read_text(encoding="utf-8") for path in (_ROOT / folder).rglob("*.py"))

"""Letting a program's own `signal.py` or `glob.py` hide the standard one, as it would without us.

Python looks in the program's folder first, but only for a module that is not yet loaded.
"""

from __future__ import annotations

import itertools
import sys
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder

from tritonsafe import _boot


def give_way_to(folder: str) -> None:
    """Forget each module that only tritonsafe has loaded, if `folder` has one of that name."""
    loaded = list(sys.modules)
    # A module moves to the end when it has been executed, so `site` follows all that it imported.
    at_start_up = {"site", "__main__", *itertools.takewhile(lambda name: name != "site", loaded)}
    ours = set(loaded) - (at_start_up - _boot.loaded_for_the_guard) - set(_boot.OUR_PACKAGES)
    hidden = {name for name in ours if "." not in name and _is_hidden(name, folder)}
    for name in loaded:
        if name.partition(".")[0] in hidden:
            del sys.modules[name]


def _is_hidden(name: str, folder: str) -> bool:
    """A bare folder hides nothing, and nothing hides what is built into the interpreter."""
    own = getattr(PathFinder.find_spec(name, [folder]), "origin", None)
    is_built_in = BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name)
    return bool(own and not is_built_in and own != getattr(sys.modules[name], "__file__", None))

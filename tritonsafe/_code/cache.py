"""Keeping guarded code between processes.

An entry is used only if everything that went into it is the same: the source's bytes and path, the
rewrite, and the interpreter. Python never looks in this folder, so a process that is not guarded
cannot meet one. It is not beside the source, which may be read-only, and where a file that pip does
not know would outlive its package.
"""

from __future__ import annotations

import marshal
import os
import sys
from importlib.util import MAGIC_NUMBER, source_hash
from pathlib import Path
from types import CodeType

from tritonsafe import _settings
from tritonsafe_kernels.errors import ignoring, reraise_interruption

_VERSION = b"tritonsafe guarded code 1\n"
_HASH_BYTES = 8


def _hash_of_the_rewrite() -> bytes | None:
    """Its source, and not our version number, which an edited checkout would keep."""
    names = "droppable", "families", "risky_sites", "shape_sources", "source"
    try:
        return b"".join(
            source_hash(Path(__file__).with_name(f"{n}.py").read_bytes()) for n in names
        )
    except OSError as error:  # it is installed without its source
        reraise_interruption(error)
        return None


#: Read now, because the package may be upgraded while this process runs.
_REWRITE = _hash_of_the_rewrite()


class Entry:
    """The place of one source file. A change to the file replaces its entry."""

    def __init__(self, filename: str, text: bytes) -> None:
        is_skipping = _settings.current.skip > 0
        name = os.fsencode(f"{filename} {sys.version} {sys.flags.optimize} {is_skipping}")
        folder = _settings.cache_folder() if _REWRITE else None
        self._path = folder and os.path.join(folder, f"{source_hash(name).hex()}.guarded")
        self._key = b"".join([_VERSION, MAGIC_NUMBER, _REWRITE or b"", name, source_hash(text)])

    def read(self) -> tuple[CodeType, bytes] | None:
        """The guarded code, and the stock code still marshalled, since that is seldom needed."""
        try:
            with open(self._path or "", "rb") as file:
                if file.read(len(self._key)) != self._key:
                    return None
                check, payload = file.read(_HASH_BYTES), file.read()
        except OSError as error:
            reraise_interruption(error)
            return None
        return marshal.loads(payload) if source_hash(payload) == check else None

    def write(self, guarded: CodeType, stock: CodeType) -> None:
        """In one step, since every rank and worker may write at once. A failure only costs time."""
        if not self._path:
            return
        payload = marshal.dumps((guarded, marshal.dumps(stock)))
        temporary = f"{self._path}.{os.urandom(4).hex()}"
        try:
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            with open(temporary, "xb") as file:
                file.write(self._key + source_hash(payload) + payload)
            os.replace(temporary, self._path)
        except OSError as error:
            reraise_interruption(error)
            with ignoring(OSError):
                os.remove(temporary)

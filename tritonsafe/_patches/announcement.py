"""The one line that says what is protected."""

from __future__ import annotations

from typing import Mapping, Sequence

from tritonsafe import _boot
from tritonsafe._reporting import log

_LISTED = 5


def announce(running: str, protected: Mapping[str, Sequence[str]]) -> None:
    """`protected` has the names of what each plugin has patched, the `running` plugin's too."""
    if log.may_inform() and log.is_new("announcement"):
        names = list(dict.fromkeys(protected[running]))
        more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
        others = ", ".join(name for name in protected if name != running and protected[name])
        log.inform(
            f"version {_boot.__version__} is protecting {running} "
            f"({', '.join(names[:_LISTED])}{more}){others and f', and also {others}'}. "
            "TRITONSAFE_QUIET=1 hides this line."
        )

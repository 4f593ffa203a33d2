"""The `Substitute` that each of the built-in fast paths starts from."""

from __future__ import annotations

from tritonsafe.plugin import Substitute


class FastPath(Substitute):
    """No size is guessed to be too small: trials decide, and only empty input skips them."""

    has_trials = True
    least_bytes = 1

"""`TRITONSAFE_SKIP=N`: leaving out the samples and the steps that would end a run.

It changes what is trained on, so it is off unless it is set. docs/skipping.md has the rules.

- `loading` leaves out what fails to load, and `samples` hands out the rest.
- `gate` keeps the optimiser from a step that `judging` finds not finite.
- `dropping` undoes a step that raises, for `trainers` and for plain `loops`.
- `ledger` counts them, tells the user, and stops the run past N.
"""

import os

from tritonsafe import _boot, _settings
from tritonsafe._dispatch.switch import Switch
from tritonsafe._patches import activation

skipping = Switch("TRITONSAFE_SKIP")


def limit() -> int:
    """N, or 0 if nothing may be skipped. A drill is there to meet the failures."""
    disabled = _settings.current.disable
    is_off = activation.plugins is None or disabled is True or "torch" in (disabled or ())
    if is_off or _boot.DRILL in os.environ or not skipping.is_on:
        return 0
    return _settings.current.skip

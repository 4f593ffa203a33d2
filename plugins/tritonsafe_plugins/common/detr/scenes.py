"""Boxes for the probes, as centres and sizes."""

from __future__ import annotations

from torch import Tensor

from tritonsafe_plugins.common.adapter import RuleSet
from tritonsafe_plugins.common.scenes import scrambled


def boxes(*shape: int, seed: int) -> Tensor:
    """Every third is tiny and in one place, where what guards a divisor shows."""
    found = scrambled(*shape, 4, seed=seed) * 0.6 + 0.02
    found[..., ::3, :] = found[..., ::3, :] * 4e-4 + found.new_tensor([0.3, 0.3, 0, 0])
    return found


def guards(*names: str) -> list[RuleSet]:
    """The ways in which these functions keep a divisor from zero, as in `EPSILONS`."""
    return [dict.fromkeys(names, guard) for guard in ("", *EPSILONS)]


#: IDEA's DINO adds one, and rfdetr has a floor.
EPSILONS = {"adds": 1e-6, "floors": 1e-7}

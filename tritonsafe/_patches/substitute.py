"""Running our code in the place of a framework's, in two tiers. docs/plugins.md is the guide."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from tritonsafe._patches.tiers import recognition, trials
from tritonsafe._patches.tiers.description import Description
from tritonsafe._reporting import log


class Substitute(Description):
    """Our code in the place of a framework's. Subclass it, and call an instance from a patch.

    The fast tier runs `ours` where the installed code is `known` and the probes agree. Any other
    code runs as stock while it fits. The rescue tier takes over when it does not: with `ours` if
    the probes agree, or else with `in_pieces` if they agree with that.

    Each method takes the arguments of the call. Its device is that of the first tensor among them,
    or in a `SimpleNamespace`. No method may change them, so that another can take over from it.
    """

    def __call__(self, *args: Any, as_called: Callable[[], Any] | None = None) -> Any:
        """The result. `as_called` makes the caller's own call, if `stock` only imitates it."""
        from tritonsafe._patches.tiers.call import Call  # most processes never make one

        return Call(self, args, as_called or partial(self.stock, *args)).run()

    def is_known(self) -> bool:
        """Whether all of `code` is `known`. In a rescue, `ours` may stand for other code too."""
        return not recognition.survey(self).unknown

    def has_fast_tier(self) -> bool:
        """For a traced patch, which cannot call the instance and so has no trial and no rescue."""
        if reason := trials.any_difference(type(self)) or recognition.why_not_fast(self):
            message = f"{self.op} is not protected in compiled code, because {reason}"
            log.warn_once((type(self), reason), message)
        return not reason

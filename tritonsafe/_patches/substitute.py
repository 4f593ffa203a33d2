"""Running our code in the place of a framework's, in two tiers. docs/plugins.md is the guide."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from tritonsafe._patches.runner import recognition, trials
from tritonsafe._patches.runner.call import Description
from tritonsafe._reporting import log


class Substitute(Description):
    """Our code in the place of a framework's. Subclass it, and call an instance from a patch.

    The fast tier runs `ours` where the installed code is `known` and the probes agree. Any other
    code runs as stock while it fits. The rescue tier takes over when it does not: with `ours` if
    the probes agree, or else with `in_pieces` if they agree with that.

    A subclass must supply `op`, `stock`, `ours`, `stock_bytes`, `code` and `probes`, and `known` if
    it is to have a fast tier. Methods that have `*args` take the arguments of the call, and may not
    change them, so that another method can take over. The call's device is that of its first
    tensor, which may be in a `SimpleNamespace`. With no tensor it is the CPU.

    Attributes:
        op: what the log calls a rescue.
        known: for each name in `code`, and each global that those functions read: its fingerprints
            between spaces, or None if it plays no part in the result.
        least_bytes: a call for which `stock_bytes` is less goes straight to the stock code.
        has_trials: set it to let trials on the user's device choose between `ours` and `stock`, in
            place of `is_quicker`.
        probe_device: set it to "cpu" if `probes` makes its tensors on `self.probe_device`. They are
            then run on each GPU too, which rounds and breaks ties in its own way. Where they
            disagree, `ours` is only a rescue.
        tolerance: set it if the result is one tensor that equals stock's only up to rounding. There
            is then no fast tier, and `code` may be empty. The probes compare gradients too, and
            allow an error of this share of the largest value.
    """

    def __call__(self, *args: Any, as_called: Callable[[], Any] | None = None) -> Any:
        """The result. `as_called` makes the caller's own call, if `stock` only imitates it."""
        from tritonsafe._patches.runner.running import Call  # most processes never make one

        return Call(self, args, as_called or partial(self.stock, *args)).run()

    def is_known(self) -> bool:
        """Whether all of `code` is `known`. In a rescue, `ours` may stand for other code too.

        So ask this before a shortcut that the probes cannot vouch for.
        """
        return not recognition.survey(self).unknown

    def has_fast_tier(self) -> bool:
        """For a traced patch, which cannot call the instance and so has no trial and no rescue.

        Ask it from a function that is marked with `torch.compiler.assume_constant_result`.
        """
        if reason := trials.any_difference(type(self)) or recognition.why_not_fast(self):
            message = f"{self.op} is not protected in compiled code, because {reason}"
            log.warn_once((type(self), reason), message)
        return not reason

"""The step that is being watched, and when it ends."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe._dispatch.modes import has_plain_arithmetic
from tritonsafe._errors import add_note
from tritonsafe._reporting.repairs import call_site
from tritonsafe_kernels.errors import is_out_of_memory, reraise_interruption

#: A step that has this many backward passes is taken to be over.
_MOST_BACKWARD_PASSES = 8


def any_element(x: Any, test: Callable[[Tensor], Tensor]) -> bool:
    """False if the values cannot be read on this rank alone, as those of a sharded tensor."""
    if not (isinstance(x, Tensor) and has_plain_arithmetic(x)):
        return False
    try:
        return bool(test(x.detach()).any())
    except RuntimeError as error:  # under vmap, or for a sparse or meta tensor
        reraise_interruption(error)
        if is_out_of_memory(error):
            raise
        return False


class Watch:
    def __init__(self) -> None:
        #: The lines that have been repaired.
        self.sites: set[str] = set()
        #: A `GradScaler` skips a step whose gradients are not finite, and expects some.
        self.has_scaler = False

    def begin(self, site: str, error: Exception) -> None:
        """At each repair. Checkpointing repeats one inside the backward pass."""
        self.sites.add(site)
        self._kind, self._args, self._place = type(error), error.args, call_site()
        self.zeroes_means, self.has_stopped, self.backward_passes = True, False, 0

    def require_finite(self, what: str, x: Any) -> None:
        if not any_element(x, lambda x: ~x.isfinite()):
            return
        self.has_stopped = True
        error = self._kind(*self._args)
        add_note(
            error,
            "this error, at {}:{}, was repaired, but then ".format(*self._place)
            + f"{what} was not finite, probably from a division by a count of zero. No gradient "
            "has been written. Handle a batch with no objects there, as with `max(count, 1)`.",
        )
        raise error


current: Watch | None = None


def start(site: str, error: Exception, mean: Callable[..., Any]) -> None:
    """`mean` is the tensors' method for as long as means are zeroed."""
    global current
    watch = current or Watch()
    watch.begin(site, error)
    current = watch
    if "mean" not in vars(Tensor):
        Tensor.mean = mean  # type: ignore[method-assign]


def note_full_batch(site: str) -> None:
    """A line has had a batch that is not empty. After a backward pass, that begins a new step."""
    watch = current
    if watch is not None and site in watch.sites:
        if watch.backward_passes:
            end()
        elif not torch.is_grad_enabled():  # an evaluation, which has no backward pass
            stop_zeroing_means()


def note_backward_pass() -> None:
    watch = current
    if watch is not None:
        watch.backward_passes += 1
        if watch.backward_passes >= _MOST_BACKWARD_PASSES:
            end()


def stop_zeroing_means() -> None:
    if watch := current:
        watch.zeroes_means = False
    if getattr(vars(Tensor).get("mean"), "__module__", "").startswith("tritonsafe."):
        del Tensor.mean


def end() -> None:
    global current
    stop_zeroing_means()
    current = None

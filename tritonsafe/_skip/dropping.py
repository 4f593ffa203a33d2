"""Undoing a training step that has raised, so that its loop can go on to the next batch."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator, NamedTuple

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tritonsafe._code.callers import variables_of
from tritonsafe._data import current, deaths, steps, suspects
from tritonsafe._errors import add_note
from tritonsafe._norms import layers
from tritonsafe._skip import errors, gradients, judging, ledger, limit, skipping
from tritonsafe._skip.judging import training
from tritonsafe_kernels.errors import frames_of, is_out_of_memory

#: A longer list is taken for a data set, and is not searched for a step's results.
_MOST_RESULTS = 256


class Attempt(NamedTuple):
    """The moment at which a step began."""

    decisions: int
    steps: int
    node_count: int


def now() -> Attempt:
    return Attempt(training.decisions, steps.finished, steps.autograd_node_count())


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    kind = type(value)
    if issubclass(kind, Tensor):
        yield value
    elif depth and issubclass(kind, (dict, list, tuple)) and len(value) <= _MOST_RESULTS:
        for item in dict.values(value) if issubclass(kind, dict) else value:
            yield from _tensors_in(item, depth - 1)


def _results(error: BaseException, attempt: Attempt) -> list[Tensor]:
    """The step's tensors that have a graph, in the variables of its loop and of its trainer."""
    variables = variables_of(frames_of(error)[0])
    values = [*variables.values(), *getattr(variables.get("self"), "__dict__", {}).values()]
    found = (x for value in values for x in _tensors_in(value, 3) if x.grad_fn)
    return [x for x in found if getattr(x.grad_fn, "_sequence_nr", int)() >= attempt.node_count]


def _is_exit_for_nan(error: BaseException, attempt: Attempt) -> bool:
    """torchvision's own loop, and the many copied from it, exit at a loss that is not finite."""
    if not (isinstance(error, SystemExit) and error.code):
        return False
    return any(x.numel() == 1 and not math.isfinite(x.item()) for x in _results(error, attempt))


def _why_not(error: BaseException, attempt: Attempt) -> str | None:
    if training.decisions != attempt.decisions or judging.steps_within_backward:
        return "the optimiser's step had begun"
    if reason := errors.why_not_drop(error):
        return reason
    if steps.finished != attempt.steps and errors.is_in_eval_mode(error):
        return "the error came from a validation"
    if training.is_in_backward and layers.instances(DistributedDataParallel):
        return "DDP cannot go on after half a backward pass"
    return None


def _undo(error: BaseException, attempt: Attempt) -> None:
    """Earlier batches' gradients are kept, unless this one has added to them."""
    has_added = training.is_in_backward or steps.finished != attempt.steps
    statistics = training.statistics
    if has_added or not training.accumulation.passes:
        statistics = training.accumulation.statistics
        training.accumulation = judging.Accumulation(statistics)
        for parameter in gradients.parameters(training.optimisers):
            parameter.grad = None
        for scaler in training.scalers:
            scaler._per_optimizer_states.clear()  # it may have unscaled them
    training.accumulation.has_dropped, training.is_in_backward = True, False
    if is_out_of_memory(error):  # the loop's variables would hold the graph through the next step
        for result in _results(error, attempt):
            if not result._is_view():
                result.detach_()
    if statistics:
        statistics.restore()


@skipping.hook
def _drop(error: BaseException, attempt: Attempt, _: bool) -> bool:
    """The last argument is the result if this hook fails."""
    if not (isinstance(error, Exception) or _is_exit_for_nan(error, attempt)):
        return False
    if errors.is_for_the_program(error) or errors.is_from_a_loader(error):
        return False
    if reason := _why_not(error, attempt):
        if isinstance(error, Exception):
            add_note(error, f"TRITONSAFE_SKIP did not drop this step, because {reason}.")
        return False
    found = [x for x in suspects.of_error(error) if x.samples]
    cause = deaths.likely_cause(error, found) if found else None
    if not ledger.skip_step(error, found, cause, attempt.steps + 1, was_raised=True):
        return False
    _undo(error, attempt)
    current.drop_step(has_begun=steps.begun != attempt.steps)
    return True


def drop(error: BaseException, attempt: Attempt) -> bool:
    """Whether the step has been undone. If not, the caller raises the error again."""
    return bool(limit() and training.optimisers and _drop(error, attempt, False))


def dropping(stand_in: Callable[[Any], Any]) -> Callable[..., Any]:
    """A handler for a trainer's method. `stand_in(trainer)` gives the result of a dropped step."""

    def run(stock: Callable[..., Any], trainer: Any, /, *args: Any, **options: Any) -> Any:
        if limit():
            judging.before_batch(None)
        attempt = now()
        try:
            return stock(trainer, *args, **options)
        except Exception as error:
            if not drop(error, attempt):
                raise
        return stand_in(trainer)

    return run

"""Which errors may be skipped, and what to tell a run that died of one without the switch."""

from __future__ import annotations

import re
import traceback
from types import FrameType
from typing import Sequence

from torch.nn import Module

from tritonsafe._data import current, journal, steps, suspects
from tritonsafe._errors import RequestedError
from tritonsafe._reporting.samples import Suspects
from tritonsafe_kernels.errors import frames_of, is_interruption

#: For each package, the name of the function in which `trainers` drops a step.
_STEPS_OF_TRAINERS = {
    "ultralytics": "_do_train",
    "mmengine": "train_step",
    "detectron2": "run_step",
    "transformers": "training_step",
    "lightning": "training_step",
    "pytorch_lightning": "training_step",
}

#: A call, in a line of source. Native code leaves no frame to go by.
_SAVING = re.compile(r"(\b|_)(save|dump)(_(?!for_)\w*)?\(")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _was_refused(error: BaseException) -> bool:
    """Whether it has a note of why it was not skipped, so that no outer step drops it."""
    return any("TRITONSAFE_SKIP" in str(x) for x in (*error.args, *getattr(error, "__notes__", ())))


def is_for_the_program(error: BaseException) -> bool:
    """Whether it is a signal, a timeout or the end of something, and so no batch's fault."""
    is_timeout = any("timeout" in kind.__name__.lower() for kind in type(error).__mro__)
    is_meant = isinstance(error, (StopIteration, RequestedError)) or is_interruption(error)
    return is_meant or is_timeout or "timed out" in str(error) or _was_refused(error)


def is_from_a_loader(error: BaseException) -> bool:
    return any(_module(x) == "torch.utils.data.dataloader" for x in frames_of(error))


def has_broken_the_gpu(error: BaseException) -> bool:
    return bool(suspects.LATE_GPU_ERROR.search(str(error)))


def why_not_drop(error: BaseException) -> str | None:
    """Why it is not safe to go on after a step has raised that, whatever the loop."""
    if has_broken_the_gpu(error):
        return "the GPU cannot be used again after this error"
    lines = (x.line or "" for x in traceback.extract_tb(error.__traceback__))
    if isinstance(error, OSError) or any(map(_SAVING.search, lines)):
        return "an error in saving, or in another use of a file, is never skipped"
    if journal.count_ranks() > 1:
        return "the other ranks would wait for this one, or fall out of step with it"
    return None


def is_in_eval_mode(error: BaseException) -> bool:
    """Whether the outermost module that it came through is."""
    frames = (x for x in frames_of(error) if _module(x) == Module.__module__)
    return not getattr(next((x.f_locals.get("self") for x in frames), None), "training", True)


def calls_backward(frames: Sequence[FrameType]) -> bool:
    return any("backward" in frame.f_code.co_names for frame in frames)


def advice(error: BaseException, found: Sequence[Suspects], nan_cause: str | None) -> str | None:
    """For a run that has died of something that the switch would have passed.

    Args:
        nan_cause: the `kind` of its cause, or "", if it died of an earlier NaN.
    """
    if nan_cause is not None:
        is_one_step = nan_cause != "divergence"
        return "TRITONSAFE_SKIP=10 would have skipped that step." if is_one_step else None
    if not (found and isinstance(error, Exception)) or is_for_the_program(error):
        return None
    frames = frames_of(error)
    packages = {_module(frame).partition(".")[0] for frame in frames}
    if found[0].role == "loading":
        has_indices = found[0].samples or "detectron2" in packages
        is_skippable = found[0].culprit and has_indices and not has_broken_the_gpu(error)
        return "TRITONSAFE_SKIP=10 would have left the sample out." if is_skippable else None
    if is_from_a_loader(error) or why_not_drop(error) or found[0].role in ("killed", "unreduced"):
        return None
    names = {frame.f_code.co_name for frame in frames}
    in_trainers = {x for x in packages if _STEPS_OF_TRAINERS.get(x) in names}
    trackers = [x for x in current.in_use() if x.request.has_gradients]
    is_training = any(x.has_trained or in_trainers or calls_backward(frames) for x in trackers)
    is_before_step = any(x.request.steps >= steps.finished for x in trackers)
    if not (is_training and (is_before_step or in_trainers - {"ultralytics"})):
        return None
    where = "" if in_trainers else ", under `tritonsafe run`,"
    return f"TRITONSAFE_SKIP=10{where} would have dropped the step."

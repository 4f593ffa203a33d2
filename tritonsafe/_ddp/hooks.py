"""Hooking DDP's reducer and the backward pass, once a process has made such a model."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence

from torch import Tensor
from torch._C._distributed_c10d import Reducer
from torch.nn.parallel import DistributedDataParallel

from tritonsafe._code import callers
from tritonsafe._code.wrapping import Function, wrap
from tritonsafe._data import journal
from tritonsafe._ddp import repairing
from tritonsafe._ddp.reduction import Reduction
from tritonsafe._dispatch import backward
from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._errors import add_note, has_note
from tritonsafe._record import slots
from tritonsafe._reporting import deaths

#: An older torch cannot say whether a pass is inside another, nor whether a reduction is finished.
_CAN_REPAIR = hasattr(Reducer, "_check_reducer_finalized")

_STATIC_GRAPH = (
    "the step before did not use the layers that the first step used, as when a batch has no "
    "objects. That is not repaired, because static_graph=True counts on the same graph in every "
    "step. Leave it out, or give find_unused_parameters=True in its place."
)

_reductions: weakref.WeakKeyDictionary[Reducer, Reduction] = weakref.WeakKeyDictionary()


def make_reducer(
    stock: Callable[..., None],
    model: DistributedDataParallel,
    parameters: Any,
    sparse: Any,
    /,
    *rest: object,
) -> None:
    """Replaces `_ddp_init_helper`, and starts to follow the model's reductions."""
    stock(model, parameters, sparse, *rest)
    _hook_reducers()
    if (
        model.find_unused_parameters
        or model.static_graph
        or getattr(model, "_use_python_reducer", False)
    ):
        return
    if parameters and isinstance(parameters[0], list):  # torch 1.10 has a list for each replica
        parameters, sparse = parameters[0], sparse[0]
    reduction = Reduction(model, parameters, sparse)
    if _CAN_REPAIR:
        backward.watch_engine(_before_backward, _after_backward)
        deaths.watch(_explain_death)
    else:
        reduction.reason = "that needs torch 2.1"
    _reductions[model.reducer] = reduction


@functools.lru_cache(maxsize=None)  # so that it runs once
def _hook_reducers() -> None:
    """Hook the reducer, because mmcv and Lightning call it without DDP's `forward`."""
    wrap(Reducer, "_rebuild_buckets", _watch_forward_start)
    wrap(Reducer, "prepare_for_backward", _watch_forward_end)


def _watch_forward_start(stock: Function) -> Function:
    def rebuild_buckets(reducer: Reducer) -> Any:
        call_outside_graph(_before_forward, reducer)
        try:
            return stock(reducer)
        except RuntimeError as error:
            _explain_error(error, reducer)
            raise

    return rebuild_buckets


def _watch_forward_end(stock: Function) -> Function:
    def prepare_for_backward(reducer: Reducer, outputs: list[Tensor]) -> Any:
        call_outside_graph(_after_forward, reducer)
        return stock(reducer, outputs)

    return prepare_for_backward


@repairing.hook
def _before_forward(reducer: Reducer) -> None:
    journal.on_phase(slots.FORWARD, None)
    if reduction := _reductions.get(reducer):
        reduction.before_forward()


@repairing.hook
def _after_forward(reducer: Reducer) -> None:
    if _CAN_REPAIR and (reduction := _reductions.get(reducer)):
        reduction.after_forward(next(callers.variables("inputs", "kwargs"), None))


@repairing.hook
def _explain_error(error: Exception, reducer: Reducer) -> None:
    if "finished reduction" not in str(error):
        return
    if "static_graph" in str(error):
        add_note(error, _STATIC_GRAPH)
    elif reduction := _reductions.get(reducer):
        add_note(error, reduction.advice())


def _explain_death(error: BaseException) -> None:
    """An unfinished reduction may show as a timeout, in a collective that no other rank reached."""
    for reduction in () if has_note(error) else list(_reductions.values()):
        reduction.explain_if_unfinished()


def _is_partial() -> bool:
    """Whether the running call of `backward` keeps its graph, or is for some tensors only."""
    given = next(callers.scopes("retain_graph", "inputs"))
    inputs = given["inputs"]  # an older torch has made a tuple of None
    has_inputs = len(inputs) > 0 if type(inputs) is tuple else inputs is not None
    return bool(given["retain_graph"]) or has_inputs


@repairing.hook
def _before_backward(roots: Sequence[Any]) -> None:
    for reduction in list(_reductions.values()):
        if backward.is_inner_pass():
            reduction.has_inner_passes = True
        else:
            reduction.before_backward(roots, _is_partial)


@repairing.hook
def _after_backward(_: object) -> None:
    for reduction in () if backward.is_inner_pass() else list(_reductions.values()):
        reduction.after_backward()

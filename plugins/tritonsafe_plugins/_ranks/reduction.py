"""One model's reductions, and finishing one that a batch with no objects would leave waiting.

The missing gradients are given as zeros, in a backward pass of their own. That suits torch's
reducer, as its `reducer.cpp` shows:

- It counts a parameter as ready when its accumulator has run, in whichever pass. The engine runs
  each accumulator on its own stream, so the zeros are ordered for NCCL as real gradients are.
- It sends its buckets in one order on every rank, each through the communication hook if there is
  one. So the zeros go in before the program's pass, or a bucket could wait behind a collective of
  SyncBatchNorm's that the other ranks reach after it. `find_unused_parameters` does the same.
- The pass that readies the last bucket waits for them all, on its caller's stream.
"""

from __future__ import annotations

import re
import sys
import threading
import traceback
import weakref
import zlib
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

from tritonsafe._errors import RequestedError, add_note
from tritonsafe._reporting import log
from tritonsafe._reporting.repairs import record_repair
from tritonsafe_kernels.errors import ignoring
from tritonsafe_plugins._loading import suspects
from tritonsafe_plugins._loading.flight import work
from tritonsafe_plugins._ranks import evidence, graphs
from tritonsafe_plugins._ranks.board import Board, store_of

#: The batch is looked up for this many repairs of a model.
_NAMED = 3

#: A reduction that an empty batch leaves unfinished is explained after this, in case of a hang.
_SECONDS_TO_EXPLAIN = 20

_NOT_EMPTY = "nothing shows that this rank's batch had no objects"
_MORE_TO_COME = "another backward pass may yet bring them"


class Reduction:
    """It holds the parameters' ids, and no reference to them or to the model."""

    def __init__(self, model: Any, parameters: Sequence[Tensor], sparse: Sequence[bool]) -> None:
        self._model = weakref.ref(model)
        self._ids = set(map(id, parameters))
        self._sparse_ids = {id(x) for x, is_sparse in zip(parameters, sparse) if is_sparse}
        self._board: Board | None = None

        # What the loop has shown of itself.
        self._steps = self._repairs = 0
        #: Whether a reduction has needed more than one backward pass.
        self._has_several_passes = False
        self._has_joined = False
        #: Whether a backward pass has run inside another, as under a reentrant checkpoint.
        self.has_inner_passes = False
        #: The names of the first step's autograd functions that are written in Python.
        self._usual_functions: set[str] = set()

        # This step.
        #: Autograd's count of its nodes, from before the last forward pass.
        self._forward_began: int | None = None
        self._is_armed = False
        self._has_objects: bool | None = None
        #: Why it is not repaired, and whether its backward pass has returned.
        self.reason, self.has_returned = _NOT_EMPTY, False
        #: The parameters that the running pass may miss, and those of them that it has reached.
        self._in_doubt: list[str] = []
        self._reached: set[str] = set()
        #: Those that have been given zeros, and those of them that had no gradient before.
        self._zeroed: list[str] = []
        self._were_none: list[str] = []
        self._hooks: list[Any] = []
        self._timer: threading.Timer | None = None

    def before_forward(self) -> None:
        """Any forward pass that has gradients, under `no_sync` too."""
        self._end_watch()
        self._forward_began, self.has_returned, self._zeroed = work(), False, []

    def after_forward(self, given: Any) -> None:
        """DDP will reduce the gradients of this one. `given` is its arguments."""
        model = self._model()
        if model is not None and not (model.find_unused_parameters or model.static_graph):
            self._has_joined |= model._join_config.enable
            self._is_armed, self._has_objects = True, evidence.has_objects(given)

    def before_backward(self, roots: Sequence[Any], is_partial: Callable[[], bool]) -> None:
        """Any outermost pass in the process, which may be another model's."""
        if self._forward_began is None:
            return
        self._end_watch()
        if self._zeroed:
            self._watch_late_pass(roots)
        elif self.has_returned and not self._has_several_passes:
            self._has_several_passes = self._has_objects is None or self._is_unfinished()
        self.has_returned = False
        if not self._is_armed:
            return
        missing = None
        if self._has_objects is False or (self._has_objects and not self._steps):
            reached = set(graphs.leaves(roots))
            missing = [name for name, x in self._parameters().items() if id(x) not in reached]
            if len(missing) == len(self._ids) and not graphs.functions(roots):
                return
        self._is_armed, self.reason = False, _NOT_EMPTY
        self._steps += 1
        if missing is not None:
            self._look_at_pass(roots, missing, is_partial())

    def _look_at_pass(self, roots: Sequence[Any], missing: list[str], is_partial: bool) -> None:
        """That of a detector's first step, or of a batch with no objects."""
        functions = graphs.functions(roots)
        if self._steps == 1:
            self._usual_functions = functions
            if board := self._open_board():
                board.post("first step", {"missing": missing})
        if self._has_objects or not missing:
            return
        has_checkpoint = self.has_inner_passes or any("Checkpoint" in x for x in functions)
        if reason := self._why_not(missing, is_partial, has_checkpoint):
            self._leave(missing, reason)
        elif has_checkpoint or (functions - self._usual_functions and not self._has_sync_norm()):
            # An inner pass may reach them, which only running this one will show.
            self._in_doubt, self._reached = missing, set()
            parameters = self._parameters()
            self._hooks = [
                parameters[name].register_hook(lambda _, name=name: self._reached.add(name))
                for name in missing
            ]
        else:
            self._finish(missing)

    def after_backward(self) -> None:
        missing = [name for name in self._in_doubt if name not in self._reached]
        self._remove_hooks()
        self.has_returned = True
        if missing:
            self._finish(missing)
        if self._were_none:
            self._restore_unused()

    def _why_not(self, missing: list[str], is_partial: bool, has_checkpoint: bool) -> str | None:
        parameters = self._parameters()
        if is_partial or self._has_several_passes or self._has_a_loss_for(missing):
            return _MORE_TO_COME
        if self._has_joined or any(id(parameters[x]) in self._sparse_ids for x in missing):
            return "the gradients are sparse, or the model has been under `join`"
        if not all(parameters[name].requires_grad for name in missing):
            return "it was frozen after DDP was made"
        if not self._open_board():
            return "its process group has no store"
        if has_checkpoint and self._has_sync_norm():
            return "the model has SyncBatchNorm and a reentrant checkpoint"
        return None

    def _has_sync_norm(self) -> bool:
        model: Any = self._model()
        return any(re.search("Sync.*(Norm|BN)", type(x).__name__) for x in model.modules())

    def _has_a_loss_for(self, missing: list[str]) -> bool:
        results = graphs.results_in_hand(self._forward_began or 0)
        return any(self._reaches_only(missing, [x]) for x in results)

    def _reaches_only(self, names: list[str], roots: Sequence[Any]) -> bool:
        """A pass that reached other parameters too could not finish the reduction."""
        parameters = self._parameters()
        own, is_reached = {id(parameters[name]) for name in names}, False
        for leaf in graphs.leaves(roots):
            if leaf in self._ids and leaf not in own:
                return False
            is_reached |= leaf in own
        return is_reached

    def _why_not_in_the_first_step(self, missing: list[str]) -> str | None:
        """No step has shown how the loop goes, so the other ranks' first passes must."""
        if self._steps > 1:
            return None
        assert self._board is not None
        if (posts := self._board.gather("first step")) is None:
            return "some rank did not say whether it uses them"
        if never := [name for name in missing if all(name in x["missing"] for x in posts)]:
            return f"no rank has ever used {_layers(never)}, which may be disconnected"
        return None

    def _finish(self, missing: list[str]) -> None:
        if len(missing) == len(self._ids):  # the pass is not for this model, on any rank perhaps
            return
        if reason := self._why_not_in_the_first_step(missing):
            self._leave(missing, reason)
        else:
            self._give_zeros(missing)

    def _give_zeros(self, missing: list[str]) -> None:
        assert self._board is not None
        self._report(missing)  # first, since a setting may forbid the repair
        parameters = self._parameters()
        self._were_none = [name for name in missing if parameters[name].grad is None]
        # Before the last bucket goes, so that whoever has the result can read this.
        self._board.post(f"unused{self._steps % 2}", [self._steps, self._were_none])
        roots = tuple(parameters[name] for name in missing)
        self._zeroed = missing
        run_engine = torch.autograd.Variable._execution_engine.run_backward  # which has no hook
        zeros = tuple(map(torch.zeros_like, roots))
        try:
            run_engine(roots, zeros, False, False, (), allow_unreachable=True, accumulate_grad=True)
        except RuntimeError as error:  # a collective has failed, so the step cannot go on
            add_note(error, "this came while zeros were given for a batch with no objects.")
            raise

    def _restore_unused(self) -> None:
        """A gradient that no rank had stays None, or AdamW would move its weight."""
        assert self._board is not None
        parameters, unused, self._were_none = self._parameters(), set(self._were_none), []
        for device in {parameters[name].device for name in unused}:
            torch.zeros((), device=device).item()  # on a GPU the reduction is only queued
        for rank in range(self._board.size):
            if unused:
                step, own = self._board.read(f"unused{self._steps % 2}", rank) or (None, ())
                unused &= set(own if step == self._steps else ())
        for name in unused:
            parameters[name].grad = None

    def _watch_late_pass(self, roots: Sequence[Any]) -> None:
        """A second pass in a repaired step, which may be the one that stock was waiting for."""

        def stop(name: str, gradient: Tensor | None) -> None:
            if gradient is not None and gradient.count_nonzero():
                raise RequestedError(
                    f"tritonsafe: a batch with no objects did not use {_layers([name])}, so its "
                    "reduction was finished with zeros. A second backward pass has now brought a "
                    "gradient, which the other ranks would never see. Add the losses up before "
                    "one backward pass, or set "
                    "TRITONSAFE_DISABLE=DistributedDataParallel._ddp_init_helper."
                )

        parameters = self._parameters()
        if not self._reaches_only(self._zeroed, roots):
            return
        self._has_several_passes = True
        if self._board and self._board.size > 1:
            self._hooks = [
                parameters[name].register_hook(lambda x, name=name: stop(name, x))
                for name in self._zeroed
            ]

    def _leave(self, missing: list[str], reason: str) -> None:
        """Most such reductions are finished by the next backward pass, which cancels the timer."""
        self.reason = f"the batch had no objects and did not use {_layers(missing)}, but {reason}"
        self._timer = threading.Timer(_SECONDS_TO_EXPLAIN, self.explain_if_unfinished)
        self._timer.daemon = True
        self._timer.start()

    def advice(self) -> str:
        return (
            f"DDP's reduction was left unfinished. That is not repaired: {self.reason}. If a step "
            "can skip a layer, give DistributedDataParallel find_unused_parameters=True."
        )

    def explain_if_unfinished(self) -> None:
        """For a rank that waits in another collective, and so never comes to DDP's own error."""
        if self.has_returned and self._is_unfinished():
            log.warn_once((id(self), self.reason), self.advice())

    def _is_unfinished(self) -> bool:
        with ignoring(RuntimeError):
            if (model := self._model()) is not None:
                model.reducer._check_reducer_finalized()
            return False
        return True

    def _end_watch(self) -> None:
        self._remove_hooks()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _remove_hooks(self) -> None:
        self._in_doubt = []
        while self._hooks:
            self._hooks.pop().remove()

    def _parameters(self) -> dict[str, Tensor]:
        """Those that DDP reduces, by name."""
        model = self._model()
        own = () if model is None else model.module.named_parameters()
        return {name: x for name, x in own if id(x) in self._ids}

    def _open_board(self) -> Board | None:
        """Only once a batch has had boxes, so that other programs leave the store alone."""
        model = self._model()
        if self._board is None and model is not None and store_of(model.process_group):
            names = zlib.crc32(" ".join(self._parameters()).encode())
            self._board = Board(model.process_group, str(names))
        return self._board

    def _report(self, missing: list[str]) -> None:
        self._repairs += 1
        named = []
        with ignoring(Exception):  # a name is not worth a run
            if self._repairs <= _NAMED:
                named = [x.as_image() for x in suspects.of_this_step()]
        detail = (
            f"this rank's batch did not use {_layers(missing)}, which would have left the other "
            "ranks waiting; finished the reduction as find_unused_parameters=True does"
        )
        record_repair("reduction", detail, _callers_line(), named=named)


def _layers(names: Iterable[str]) -> str:
    layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
    more = f" and {len(layers) - 5} more" if len(layers) > 5 else ""
    return ", ".join(layers[:5]) + more


def _callers_line() -> tuple[str, int]:
    """That of the program's call of `backward`."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not str(frame.f_globals.get("__name__")).startswith(("torch.", "tritonsafe")):
            return frame.f_code.co_filename, line
    return "<unknown>", 0

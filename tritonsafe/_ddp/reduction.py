"""Following one model's reductions, to find those that a batch with no objects leaves waiting.

docs/repairs.md has the rules. Parameters go by their names here, which are the same on every rank.
"""

from __future__ import annotations

import re
import threading
import weakref
import zlib
from functools import cached_property, partial
from typing import Any, Callable, Collection, Sequence

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tritonsafe._data.steps import autograd_node_count
from tritonsafe._ddp import evidence, graphs, zeros
from tritonsafe._ddp.store import RankStore, store_of
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import ignoring

#: The batch is named in this many of a model's repairs.
_REPAIRS_NAMED = 3

#: A reduction that an empty batch leaves unfinished is explained after this, in case of a hang.
_SECONDS_TO_EXPLAIN = 20

_NOT_EMPTY = "nothing shows that this rank's batch had no objects"


class Reduction:
    """The state of one DDP model. It holds no reference to the model or to its parameters."""

    def __init__(
        self, model: DistributedDataParallel, parameters: Sequence[Tensor], sparse: Sequence[bool]
    ) -> None:
        self._model: Callable[[], Any] = weakref.ref(model)
        self._ids = set(map(id, parameters))
        self._sparse_ids = {id(x) for x, is_sparse in zip(parameters, sparse) if is_sparse}

        # What the loop has shown of itself.
        self._steps = self._repairs = 0
        self._has_needed_several_passes = self._has_joined = False
        #: Whether a backward pass has run inside another, as under a reentrant checkpoint.
        self.has_inner_passes = False
        #: The first step's autograd functions that are written in Python.
        self._usual_functions: set[str] = set()

        # This step.
        #: Autograd's count of its nodes, from before the forward pass.
        self._nodes_before_forward = 0
        self._is_awaiting_backward = self._has_backward_returned = False
        self._has_objects: bool | None = None
        #: Why it is not repaired.
        self.reason = _NOT_EMPTY
        #: The parameters that the running pass has yet to reach, if they are being watched.
        self._unreached: set[str] = set()
        #: Those that have been given zeros, and those of them that had no gradient before.
        self._zeroed: Collection[str] = ()
        self._unused: Collection[str] = ()
        #: Each removes a hook or cancels a timer.
        self._to_undo: list[Callable[[], None]] = []

    def before_forward(self) -> None:
        """Called for any forward pass that has gradients, under `no_sync` too."""
        self._undo()
        self._nodes_before_forward, self._has_backward_returned, self._zeroed = (
            autograd_node_count(),
            False,
            (),
        )

    def after_forward(self, arguments: object) -> None:
        """Called for a forward pass whose gradients DDP will reduce."""
        model = self._model()
        is_plain = model is not None and not (model.find_unused_parameters or model.static_graph)
        if is_plain and store_of(model.process_group):
            self._has_joined |= model._join_config.enable
            self._is_awaiting_backward, self._has_objects = True, evidence.has_objects(arguments)

    def before_backward(self, roots: Sequence[Any], is_partial: Callable[[], bool]) -> None:
        """Called for any outermost backward pass in the process, which may be another model's."""
        self._undo()
        if self._has_backward_returned:
            self._note_further_pass(roots)
        self._has_backward_returned = False
        if not (self._is_awaiting_backward and self._model() is not None):
            return
        missing = None
        if self._has_objects is False or (self._has_objects and not self._steps):
            reached = set(graphs.leaves(roots))
            missing = [name for name, x in self._parameters().items() if id(x) not in reached]
            if len(missing) == len(self._ids) and not graphs.functions(roots):
                return
        self._is_awaiting_backward, self.reason = False, _NOT_EMPTY
        self._steps += 1
        if missing is not None:
            self._consider_repair(graphs.functions(roots), missing, is_partial())

    def after_backward(self) -> None:
        """Give zeros to what the pass did not reach, and take back those that no rank needed."""
        self._has_backward_returned = True
        if missing := self._unreached:
            self._undo()
            self._finish(sorted(missing))
        if unused := self._unused:
            self._unused = ()
            zeros.restore(self._parameters(unused), self._store, self._steps)

    def _note_further_pass(self, roots: Sequence[Any]) -> None:
        """A step has a second pass. After zeros, it may be the one that stock would wait for."""
        if self._zeroed and self._reaches_only(self._zeroed, roots):
            self._has_needed_several_passes = True
            if self._store.size > 1:
                self._hook(self._zeroed, zeros.refuse_late_gradient)
        elif not self._has_needed_several_passes:
            # Asking leaves an error in DDP's own log, so only a detector's reducer is asked.
            self._has_needed_several_passes = self._has_objects is None or self._is_unfinished()

    def _consider_repair(self, functions: set[str], missing: list[str], is_partial: bool) -> None:
        """Decide on the `missing` gradients of a first step, or of a batch with no objects."""
        if self._steps == 1:
            self._usual_functions = functions
            self._store.post("first step", {"missing": missing})
        if self._has_objects or not missing:
            return
        has_checkpoint = self.has_inner_passes or any("Checkpoint" in x for x in functions)
        if reason := self._why_not_repair(missing, is_partial, has_checkpoint):
            self._leave_unfinished(missing, reason)
        elif has_checkpoint or (functions - self._usual_functions and not self._has_sync_norm()):
            # An inner pass may reach them, which only running this one will show.
            self._unreached = set(missing)
            self._hook(missing, lambda name, _: self._unreached.discard(name))
        else:
            self._finish(missing)

    def _why_not_repair(
        self, missing: list[str], is_partial: bool, has_checkpoint: bool
    ) -> str | None:
        parameters = self._parameters(missing).values()
        has_loss_for_them = any(
            self._reaches_only(missing, [x])
            for x in graphs.results_in_callers(self._nodes_before_forward)
        )
        if is_partial or has_loss_for_them or self._has_needed_several_passes:
            return "another backward pass may yet bring them"
        if self._has_joined or not self._sparse_ids.isdisjoint(map(id, parameters)):
            return "the gradients are sparse, or the model has been under `join`"
        if not all(x.requires_grad for x in parameters):
            return "it was frozen after DDP was made"
        if has_checkpoint and self._has_sync_norm():
            return "the model has SyncBatchNorm and a reentrant checkpoint"
        return None

    def _why_not_in_the_first_step(self, missing: list[str]) -> str | None:
        """No step has shown how the loop goes, so the other ranks' first passes must."""
        if (posts := self._store.gather("first step")) is None:
            return "some rank did not say whether it uses them"
        if never := [name for name in missing if all(name in x["missing"] for x in posts)]:
            return f"no rank has ever used {zeros.layers(never)}, which may be disconnected"
        return None

    def _finish(self, missing: list[str]) -> None:
        """Repair the step, by giving zeros for the `missing` gradients."""
        if len(missing) == len(self._ids):  # the pass is not for this model
            return
        if self._steps == 1 and (reason := self._why_not_in_the_first_step(missing)):
            self._leave_unfinished(missing, reason)
            return
        self._repairs += 1
        zeros.report(
            missing, self._repairs <= _REPAIRS_NAMED
        )  # first, since a setting may forbid it
        self._zeroed = missing
        self._unused = zeros.give(self._parameters(missing), self._store, self._steps)

    def _leave_unfinished(self, missing: list[str], reason: str) -> None:
        """Explain it after a while. Mostly the next backward pass finishes it, and cancels that."""
        layers = zeros.layers(missing)
        self.reason = f"the batch had no objects and did not use {layers}, but {reason}"
        timer = threading.Timer(_SECONDS_TO_EXPLAIN, self.explain_if_unfinished)
        timer.daemon = True
        timer.start()
        self._to_undo.append(timer.cancel)

    def advice(self) -> str:
        return (
            f"DDP's reduction was left unfinished. That is not repaired: {self.reason}. If a step "
            "can skip a layer, give DistributedDataParallel find_unused_parameters=True."
        )

    def explain_if_unfinished(self) -> None:
        """For a rank that waits in another collective, and so never comes to DDP's own error."""
        if self._has_backward_returned and self._is_unfinished():
            log.warn_once((id(self), self.reason), self.advice())

    def _is_unfinished(self) -> bool:
        with ignoring(RuntimeError):
            if (model := self._model()) is not None:
                model.reducer._check_reducer_finalized()
            return False
        return True

    def _has_sync_norm(self) -> bool:
        return any(re.search("Sync.*(Norm|BN)", type(x).__name__) for x in self._model().modules())

    def _reaches_only(self, names: Collection[str], roots: Sequence[Any]) -> bool:
        """Whether a pass from `roots` reaches some of those parameters, and none of the others."""
        own, is_reached = set(map(id, self._parameters(names).values())), False
        for leaf in graphs.leaves(roots):
            if leaf in self._ids and leaf not in own:
                return False
            is_reached |= leaf in own
        return is_reached

    def _parameters(self, names: Collection[str] | None = None) -> dict[str, Tensor]:
        """The parameters that DDP reduces, or the named ones among them."""
        model = self._model()
        every = () if model is None else model.module.named_parameters()
        own = {name: x for name, x in every if id(x) in self._ids}
        return own if names is None else {name: own[name] for name in names}

    def _hook(self, names: Collection[str], hook: Callable[[str, Tensor], None]) -> None:
        for name, parameter in self._parameters(names).items():
            self._to_undo.append(parameter.register_hook(partial(hook, name)).remove)

    def _undo(self) -> None:
        self._unreached = set()
        while self._to_undo:
            self._to_undo.pop()()

    @cached_property
    def _store(self) -> RankStore:
        """It is made once a batch has had boxes, so that other programs leave the store alone."""
        names = zlib.crc32(" ".join(self._parameters()).encode())
        return RankStore(self._model().process_group, str(names))

"""One model's reductions, and finishing one that this rank would leave waiting.

The missing gradients are given as zeros, in a backward pass of their own. That is done only when no
other pass can bring them. docs/ranks.md has the rules.

A hook on each parameter notes its gradient. At a pass's first gradient, autograd is asked which
parameters the pass will reach, and the rest get their zeros at once. With more than two ranks the
sums can round differently from those of `find_unused_parameters=True`, whose buckets differ.
"""

from __future__ import annotations

import collections
import re
import sys
import threading
import traceback
import weakref
import zlib
from functools import partial
from typing import Any, Iterable, NamedTuple

import torch
from torch import Tensor

from tritonsafe._errors import RequestedError
from tritonsafe._reporting.repairs import record_repair
from tritonsafe_kernels.errors import ignoring
from tritonsafe_plugins._loading import suspects
from tritonsafe_plugins._loading.flight import work
from tritonsafe_plugins._ranks import graphs
from tritonsafe_plugins._ranks.board import Board
from tritonsafe_plugins._ranks.note import Note

CAN_TELL = hasattr(torch._C, "_current_graph_task_id") and work is not int

#: The batch is looked up for this many repairs of a model.
_NAMED = 3

_MORE_TO_COME = "another backward pass may yet bring them"

_names_taken: collections.Counter[tuple[int, int]] = collections.Counter()


class Pass(NamedTuple):
    """A call of `backward`."""

    may_be_followed: bool
    thread: int
    #: The models that have had a gradient from it.
    reductions: list[Reduction]


#: The backward passes that are running, the outermost first.
passes: list[Pass] = []
#: Set once two threads have run a pass at the same time, which leaves that list in doubt.
has_rival_passes = threading.Event()


class Reduction:
    def __init__(self, model: Any, parameters: list[Tensor], has_sparse: bool) -> None:
        self.model, self.parameters, self.has_sparse = weakref.ref(model), parameters, has_sparse
        with torch.enable_grad():
            views: list[Any] = [x.expand_as(x) for x in parameters]
        #: Each parameter's accumulator, to which the reducer has added its own hook.
        self.nodes = [view.grad_fn.next_functions[0][0] for view in views]
        self.board: Board | None = None

        # What the loop has shown of itself.
        self.finished = 0
        self.most_passes = 0
        self.has_late_passes = self.has_joined = False
        #: The parameters whose gradients come in an inner pass, as under a reentrant checkpoint.
        self.hidden: set[int] = set()
        self.known_skips: set[frozenset[int]] = set()
        self.repairs = self.votes = 0

        # This step.
        self.is_armed = self.is_reduced = False
        self.since = self.passes = 0
        self.fed: set[int] = set()
        #: Those that have had a gradient since the last reduction, under `no_sync` too.
        self.used: set[int] = set()
        #: Those that have been given zeros, each with its gradient from before.
        self.zeroed: dict[int, Tensor | None] = {}
        self.note = Note()
        self._names: dict[frozenset[int], str] = {}
        self._is_feeding = False

    def before_forward(self) -> None:
        """Any forward pass that has gradients. If a reduction is unfinished, DDP raises next."""
        self.note.give()
        self.is_reduced, self.since = False, work()
        self.zeroed = {}

    def arm(self) -> None:
        """DDP will reduce the gradients of this forward pass."""
        model = self.model()
        if model is None or model.find_unused_parameters or model.static_graph:
            return
        if self.board is None:
            self._begin(model)
        self.has_joined |= model._join_config.enable
        self.is_armed, self.passes, self.fed = True, 0, set()

    def _begin(self, model: Any) -> None:
        """Every rank arms its copies of one model in the same order."""
        shapes = zlib.crc32(repr([tuple(x.shape) for x in self.parameters]).encode())
        key = id(model.process_group), shapes
        _names_taken[key] += 1
        self.board = Board(model.process_group, f"{shapes}/{_names_taken[key]}")
        for slot in range(2):
            self.board.post(f"unused{slot}", None)

    def watch(self) -> None:
        """The nodes must not keep this object, and so the model's parameters, alive."""
        for index, node in enumerate(self.nodes):
            node.register_hook(partial(_on_gradient, weakref.ref(self), index))

    def on_gradient(self, index: int) -> None:
        if self._is_feeding or not passes:
            self.fed.add(index)
            return
        is_first = self not in passes[0].reductions
        if is_first:
            passes[0].reductions.append(self)
            self._begin_pass(index)
        if len(passes) > 1:
            self.hidden.add(index)
        self.used.add(index)
        if self.is_armed:
            self.fed.add(index)
            if not self.finished and len(self.fed) == len(self.nodes) and self.board:
                self.board.post(f"first{self.votes}", [])
            elif is_first and self.finished and len(passes) == 1 and CAN_TELL:
                self._look_ahead()

    def _begin_pass(self, index: int) -> None:
        self.note.hold()
        self.passes += self.is_armed
        if self.is_reduced and index in self.zeroed and not self.has_late_passes:
            raise RequestedError(
                f"tritonsafe: {self._layers([index])} had no gradient, so its reduction was "
                "finished with zeros. Now a further backward pass has brought one, which the other "
                "ranks would never see. Add the losses up before one backward pass, or set "
                "TRITONSAFE_DISABLE=DistributedDataParallel._ddp_init_helper."
            )
        self.has_late_passes |= self.is_reduced

    def _look_ahead(self) -> None:
        """At a pass's first gradient. Later, a bucket could be out of order with SyncBatchNorm."""
        will_run = map(torch._C._will_engine_execute_node, self.nodes)
        missing = {i for i, runs in enumerate(will_run) if not runs} - self.fed - self.hidden
        if missing and not self._doubt(missing, passes[0]):
            self._feed(missing)

    def after_pass(self, ended: Pass) -> None:
        if not self.is_armed:
            return
        if missing := set(range(len(self.nodes))) - self.fed:
            doubt = self._doubt(missing, ended) or self._doubt_at_the_end(missing)
            if doubt:
                self._keep_note(missing, doubt)
                return
            self._feed(missing)
        self.is_armed, self.is_reduced, self.note.text = False, True, None
        self.most_passes = max(self.most_passes, self.passes)
        if self.zeroed:
            self._restore_unused()
        self.finished += 1
        self.used = set()
        if self.zeroed:
            self._report()

    def _doubt(self, missing: set[int], current: Pass) -> str | None:
        """Why they may not be given zeros."""
        if not CAN_TELL:
            return "before torch 2.1 it cannot be told whether another backward pass will come"
        if self.has_joined or self.has_sparse:
            return "the model has sparse gradients, or has been under `join`"
        if has_rival_passes.is_set():
            return "several threads run backward passes"
        if not all(self.parameters[index].requires_grad for index in missing):
            return "it was frozen after DDP was made"
        if current.may_be_followed or self.passes < self.most_passes:
            return _MORE_TO_COME
        if frozenset(missing) not in self.known_skips:
            others = [node for index, node in enumerate(self.nodes) if index not in missing]
            if graphs.may_feed([self.nodes[index] for index in missing], others, self.since):
                return _MORE_TO_COME
            self.known_skips.add(frozenset(missing))
        return None

    def _doubt_at_the_end(self, missing: set[int]) -> str | None:
        assert self.board is not None
        if self.finished:
            kinds = {type(x).__name__ for x in self.model().modules()}  # type: ignore[union-attr]
            is_late = any(re.search("Sync.*(Norm|BN)", name) for name in kinds)
            return "the other ranks' SyncBatchNorm has already gone ahead" if is_late else None
        # No step has shown how the loop goes, nor that any rank uses these layers.
        subject, self.votes = f"first{self.votes}", self.votes + 1
        self.board.post(subject, sorted(missing))
        if (all_missing := self.board.gather(subject)) is None:
            return "some rank did not say whether it uses them"
        if never := missing.intersection(*all_missing):
            return f"no rank has ever used {self._layers(never)}, which may be disconnected"
        return None

    def _feed(self, missing: set[int]) -> None:
        assert self.board is not None
        parameters = {index: self.parameters[index] for index in sorted(missing)}
        self.zeroed.update(
            (i, None if x.grad is None else x.grad.clone()) for i, x in parameters.items()
        )
        self.fed |= missing
        # Before the last bucket goes, so that whoever has the result can read this.
        self.board.post(
            f"unused{self.finished % 2}", [self.finished, [*self.zeroed.keys() - self.used]]
        )
        self._is_feeding = True
        try:
            zeros = [torch.zeros_like(x) for x in parameters.values()]
            torch.autograd.backward(list(parameters.values()), zeros)
        finally:
            self._is_feeding = False

    def _restore_unused(self) -> None:
        """A gradient that no rank had stays as it was, or AdamW would move its weight."""
        assert self.board is not None
        for device in {self.parameters[index].device for index in self.zeroed}:
            torch.zeros((), device=device).item()  # on a GPU the reduction is only queued
        unused = set(self.zeroed)
        for rank in range(self.board.size):
            step, own = self.board.read(f"unused{self.finished % 2}", rank) or (None, ())
            unused &= set(own if step == self.finished else ())
            if not unused:
                return
        for index in unused:
            parameter, before = self.parameters[index], self.zeroed[index]
            parameter.grad = before if before is None else parameter.grad.detach().copy_(before)  # type: ignore[union-attr]

    def _layers(self, indices: Iterable[int]) -> str:
        names = {id(x): name for name, x in self.model().module.named_parameters()}  # type: ignore[union-attr]
        own = (names.get(id(self.parameters[index]), "?") for index in sorted(indices))
        layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in own))
        return ", ".join(layers[:5]) + f" and {len(layers) - 5} more" * (len(layers) > 5)

    def _report(self) -> None:
        self.repairs += 1
        named = []
        with ignoring(Exception):  # a name is not worth a run
            named = (
                [x.as_image() for x in suspects.of_this_step()] if self.repairs <= _NAMED else []
            )
        detail = (
            f"this rank's batch did not use {self._layers(self.zeroed)}, which would have left "
            "the other ranks waiting; finished the reduction as find_unused_parameters=True does"
        )
        record_repair("reduction", detail, _callers_line(), named=named)

    def _keep_note(self, missing: set[int], doubt: str) -> None:
        """A loop with several passes comes here at every step, and finding the names is slow."""
        key = frozenset(missing)
        if key not in self._names:
            self._names = {key: self._layers(missing)}
        self.note.keep(
            f"DDP's reduction is unfinished, because this rank has no gradients for "
            f"{self._names[key]}. That is not repaired, because {doubt}. If a batch with no "
            "objects can skip a layer, give DistributedDataParallel find_unused_parameters=True."
        )


def _callers_line() -> tuple[str, int]:
    """That of the program's call of `backward`."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not str(frame.f_globals.get("__name__")).startswith(("torch.", "tritonsafe")):
            return frame.f_code.co_filename, line
    return "<unknown>", 0


def _on_gradient(reduction: weakref.ref[Reduction], index: int, *_: Any) -> None:
    if found := reduction():
        found.on_gradient(index)

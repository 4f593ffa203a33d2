"""Loops under DDP with gloo, each in forked ranks of its own. `ranks.py WAY CASE:RANKS...`

The way is `plain`, or `unused` for find_unused_parameters=True. It prints each case's outcomes as JSON.
"""

import contextlib
import datetime
import json
import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

STEPS = 6


class AllReduce(torch.autograd.Function):
    """A collective in the backward pass, as SyncBatchNorm has. That itself needs a GPU."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        dist.all_reduce(total := gradient.clone())
        return total


class Recompute(torch.autograd.Function):
    """A reentrant checkpoint under another name."""

    @staticmethod
    def forward(context, layers, x):
        context.layers, context.x = layers, x.detach().requires_grad_()
        return layers(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.layers(context.x).backward(gradient)
        return None, context.x.grad


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.stem, self.body, self.head, self.tail = (nn.Linear(48, 48) for _ in range(4))
        if case.startswith("disconnected"):
            self.orphan = nn.Linear(2, 2)
        if case.startswith(("two_passes", "late_graph", "surprise")):
            self.other = nn.Linear(48, 48)

    def forward(self, x, has_objects, boxes=None):
        if self.case.startswith("two_passes"):
            return self.stem(x).square().mean() + self.other(x).mean(), self.rest(x, has_objects)
        x = self.stem(x)
        if self.case == "sync_norm":
            x = AllReduce.apply(x)
        if self.case == "own_function_that_works" and boxes is not None:
            return Recompute.apply(lambda x: self.rest(x, True), x)
        if self.case.endswith("checkpoint"):
            is_reentrant = self.case.startswith("reentrant")
            return checkpoint(self.rest, x, has_objects, use_reentrant=is_reentrant)
        if self.case == "skipped_by_the_loss":
            return self.rest(x, False), self.head(x)
        return self.rest(x, has_objects)

    def rest(self, x, has_objects):
        x = self.body(x)
        return self.tail(self.head(x) if has_objects else x).square().mean()


def is_empty(case, rank, size, step):
    if case in ("disconnected", "late_graph", "surprise", "has_objects") or "that_works" in case:
        return case.startswith("two_passes_from_step_3") and step == 3 and rank == 1
    if case == "disconnected_and_empty":
        return rank == 1
    if case == "first_step":
        return step == 0 and rank == 0
    if case in ("every_rank", "every_rank_zeroed", "accumulation", "no_sync", "bucket_view"):
        return step in (3, 5) or (step == 2 and rank) or (step == 4 and case != "no_sync")
    return step in (2, 3) and (rank == size - 1 or (rank == 1 and step == 3))


def backward(case, model, x, has_objects, step, scale):
    if case.startswith("two_passes"):
        first, second = model(x, has_objects or "that_works" in case)
        if case == "two_passes_from_step_3_that_works" and step < 3:
            return (first + second).backward()
        first.backward()
        second.backward()
    elif case == "retained_that_works":
        loss, own = model(x, has_objects), list(model.parameters())
        loss.backward(inputs=own[:3], retain_graph=True)
        loss.backward(inputs=own[3:])
    elif case.startswith(("late_graph", "surprise")):
        loss = model(x, has_objects or case == "surprise_when_empty")
        if case.startswith("surprise") and step < 2:
            return (loss + model.module.other(x).mean()).backward()
        loss.backward()
        model.module.other(x).mean().backward()
    elif case == "own_zeros_that_works":  # as users mend this by hand
        has_objects = not (step == 2 and dist.get_rank())
        model(x, has_objects, torch.ones(3 * has_objects, 4)).backward()
        if not has_objects:
            (0 * model.module.head(x).sum()).backward()
    elif case == "own_function_that_works":
        model(x, True, torch.ones(0, 4) if step == 2 else None).backward()
    elif case == "skipped_by_the_loss":
        loss, boxes = model(x, has_objects)
        (loss + boxes.mean() if has_objects else loss).backward()
    elif case == "other_passes":
        loss, other = model(x, has_objects), torch.ones(1, requires_grad=True)
        for each in (other * 2, loss, other * 3):
            each.backward()
    elif case == "collated":
        model(x, has_objects, boxes=torch.ones(1, 3 * has_objects, 4)).backward()
    elif case == "has_objects":
        model(x, not (step == 2 and dist.get_rank())).backward()
    else:
        scale(model(x, has_objects)).backward(retain_graph=case == "always_retained")


def train(way, case, rank, size):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        Net(case),
        bucket_cap_mb=25 if case == "compiled" else 0.005,
        find_unused_parameters=way == "unused",
        gradient_as_bucket_view=case == "bucket_view",
    )
    if case == "compressed":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu") if case == "scaler" else None
    run = torch.compile(model, backend="eager") if case == "compiled" else model
    torch.manual_seed(rank)
    data = [
        (torch.randn(4, 48), torch.ones(3 * (not is_empty(case, rank, size, x)), 4), f"{x}.jpg")
        for x in range(STEPS)
    ]
    for step, (x, boxes, _) in enumerate(DataLoader(data, None, num_workers=case == "worker")):
        is_accumulating = case in ("accumulation", "no_sync") and step % 2 == 0
        with model.no_sync() if is_accumulating and case == "no_sync" else contextlib.nullcontext():
            backward(case, run, x, len(boxes) > 0, step, scaler.scale if scaler else lambda x: x)
        if is_accumulating:
            continue
        if case == "collective":
            dist.all_reduce(total := torch.tensor([rank + 1.0]))
            assert total == size * (size + 1) / 2
        if scaler:
            scaler.unscale_(optimiser)
        if case in ("clipping", "scaler"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        (scaler.step(optimiser), scaler.update()) if scaler else optimiser.step()
        optimiser.zero_grad(set_to_none=case != "every_rank_zeroed")
    return torch.cat([x.detach().flatten() for x in model.parameters()]).tolist()


def one_rank(way, case, rank, size, folder):
    os.dup2(os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    wait = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", wait, size, rank)
    try:
        outcome = {"weights": train(way, case, rank, size)}
        dist.barrier()
    except Exception as error:
        outcome = {"error": "\n".join([str(error), *getattr(error, "__notes__", ())])}
    if tritonsafe := sys.modules.get("tritonsafe._reporting.repairs"):
        outcome["repairs"] = sum(x["count"] for x in tritonsafe.repairs())
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(outcome, file)
    os._exit(0)


def run_case(way, case, size):
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=one_rank, args=(way, case, x, size, folder)) for x in range(size)
        ]
        for method in ("start", "join"):
            for process in ranks:
                getattr(process, method)()
        for rank in range(size):
            with open(f"{folder}/{rank}.json") as outcome, open(f"{folder}/{rank}.log") as log:
                yield {"repairs": 0, **json.load(outcome), "log": log.read()}


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.optim.SGD([nn.Parameter(torch.ones(1))], 1)  # its imports are slow, so they are made once
    words = (x.split(":") for x in sys.argv[2:])
    print(json.dumps({f"{x}:{n}": list(run_case(sys.argv[1], x, int(n))) for x, n in words}))

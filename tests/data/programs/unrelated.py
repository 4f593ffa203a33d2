"""Programs that train no detector. `unrelated.py NAME...` runs each in a forked process and folder.

A name is a seed, from which a program is drawn, "training" and a seed, or that of a `case_` function.
Each process ends as any script does, so the exit handlers run. Its output and status are left in its
folder.
"""

import concurrent.futures
import contextlib
import copy
import hashlib
import os
import pickle
import random
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import helpers
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from support.forking import in_a_child, start_two_ranks

STEPS = 5


def show(*values):
    print(*(hashlib.md5(x.detach().numpy().tobytes()).hexdigest() if torch.is_tensor(x) else x for x in values))  # fmt: skip


class Inbox(Dataset):
    """Each sample has an effect, which it would have twice if it were loaded twice."""

    def __init__(self, effect, bad=None):
        self.effect, self.bad = effect, bad
        self.files = [f"inbox/{i}.png" for i in range(24)]
        os.makedirs("inbox", exist_ok=True)
        for name in self.files:
            Path(name).write_text(name)
        self.pipe, writer = os.pipe()
        os.write(writer, bytes(range(200)))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        name, value = self.files[index], index
        if self.effect == "deletes":  # whatever has waited longest
            os.remove(min(Path("inbox").iterdir()))
        elif self.effect == "pipe":
            value = os.read(self.pipe, 1)[0]
        elif self.effect == "cache":
            with open(f"{name}.cache", "a") as cache:
                cache.write("once\n")
        elif self.effect == "warns":
            warnings.warn("an old sample", stacklevel=2)
        if index == self.bad:
            raise KeyError(name)
        # An empty list of labels is no sign of a detector.
        return {"x": torch.rand(4) + value, "path": name, "labels": list(range(index % 2))}


class Frames(IterableDataset):
    def __init__(self, inbox):
        self.inbox = inbox

    def __iter__(self):
        try:
            yield from map(self.inbox.__getitem__, range(len(self.inbox)))
        finally:
            Path("closed").touch()


def loading(draw):
    effect = draw.choice(["deletes", "pipe", "cache", "warns"])
    ending = draw.choice(["finishes", "leaves", "crashes", "skips", "bad sample", "exits"])
    data = Inbox(effect, bad=draw.randrange(12) if ending in ("skips", "bad sample") else None)
    kind = draw.choice(["plain", "subset", "stream"])
    data = {"plain": data, "subset": Subset(data, range(16)), "stream": Frames(data)}[kind]
    # How far a worker has got when a loop is left is a race, so there the effects would vary.
    workers = draw.choice([0, 1]) if ending in ("finishes", "skips") or effect == "pipe" else 0
    is_shuffled = kind != "stream" and draw.random() < 0.5
    options = {"num_workers": workers, "collate_fn": lambda samples: samples}
    batches = iter(DataLoader(data, draw.choice([None, 1, 4]), is_shuffled, **options))
    for step in range(99):
        try:
            batch = next(batches)
        except StopIteration:
            break
        except KeyError as error:
            if ending != "skips":
                raise
            show(error)
            continue
        show(*(sample["x"] for sample in (batch if isinstance(batch, list) else [batch])))
        if step == 2 and ending == "leaves":
            break
        if step == 2 and ending == "exits":
            sys.exit(3)
        assert not (step == 2 and ending == "crashes")
    show(torch.rand(1), random.random())


class Towers(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.recomputes = recomputes
        self.stem, self.head, self.other = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, uses_other=True):
        hidden = self.stem(x)
        if self.recomputes is None:
            first = self.head(hidden)
        else:
            first = checkpoint(self.head, hidden, use_reentrant=self.recomputes)
        return first.square().mean(), self.other(x).square().mean() if uses_other else None


def one_pass(model, x):
    sum(model(x)).backward()


def two_passes(model, x):
    for loss in model(x):
        loss.backward()


def late_graph(model, x):
    model(x, uses_other=False)[0].backward()
    model.module.other(x).square().mean().backward()


def partial_passes(model, x):
    if model.module.recomputes:  # a reentrant checkpoint refuses `inputs`
        return one_pass(model, x)
    loss, (first, *others) = sum(model(x)), model.parameters()
    loss.backward(inputs=first, retain_graph=True)
    loss.backward(inputs=others)


def accumulation(model, x):
    with model.no_sync():
        model(x, uses_other=False)[0].backward()
    one_pass(model, x)


def view_under_no_grad(model, x):
    with torch.no_grad():
        view = model.module.other.weight[0]
        model.module.other.weight.mul_(0.99)
    two_passes(model, x)
    return view


def around_the_wrapper(model, x):
    sum(model.module(x)).backward()
    model.zero_grad()
    one_pass(model, x)


def work_on_one_rank(model, x):
    if dist.get_rank() == 0:
        torch.ones(3, requires_grad=True).square().sum().backward()
        with torch.no_grad():
            show(helpers.reduce_dict({"loss": model.module(x)[0]}, is_distributed=False))
    one_pass(model, x)


def logging_losses(model, x):
    losses = dict(zip("ab", model(x)))
    sum(losses.values()).backward()
    show(helpers.reduce_dict({name: loss.detach() for name, loss in losses.items()}))


STYLES = [
    *(one_pass, two_passes, late_graph, partial_passes, accumulation),
    *(view_under_no_grad, around_the_wrapper, work_on_one_rank, logging_losses),
]


def train(styles, recomputes=None, ending="finishes", **options):
    start_two_ranks()
    model = nn.parallel.DistributedDataParallel(Towers(recomputes), **options)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    data = [{"x": torch.rand(3, 4), "labels": []} for _ in styles]
    kept = []
    for style, batch in zip(styles, DataLoader(data, None)):
        optimiser.zero_grad()
        kept.append(style(model, batch["x"]))
        optimiser.step()
        show(nn.utils.parameters_to_vector(model.parameters()))
    if ending == "skips a layer":  # the reduction is never finished, and no one asks
        optimiser.zero_grad()
        model(batch["x"], uses_other=False)[0].backward()
        show(model.module.head.weight.grad)
    dist.barrier()
    dist.destroy_process_group()
    assert ending != "crashes"
    return model


def ranks(draw):
    """Most loops keep to one style for a while, and then change."""
    styles = [one_pass] * draw.randrange(3)
    styles += draw.choices(STYLES, k=STEPS - len(styles))
    ending = draw.choice(["finishes", "finishes", "skips a layer", "crashes"])
    is_view = draw.random() < 0.3
    train(styles, draw.choice([None, False, True]), ending, gradient_as_bucket_view=is_view)


ODDITIES = "mask", "missing values", "sparse", "dropped gradient", "vector", "two models"


def training(seed):
    """One process, whose losses are finite, whatever else is not."""
    draw, odd = random.Random(seed), ODDITIES[seed % len(ODDITIES)]
    options = draw.choice([{}, {"create_graph": True}, {"retain_graph": True}])
    dtype = draw.choice([torch.float32, torch.float64, torch.bfloat16])
    x = torch.rand(100, 4, dtype=dtype)
    if odd == "missing values":
        x[::3, 0] = float("nan")
    model, other = nn.Linear(4, 4).to(dtype), nn.Linear(4, 4).to(dtype)
    mask = nn.Parameter(torch.tensor([0, 0, 0, -float("inf")], dtype=dtype))
    table = nn.Embedding(9, 4, sparse=True).to(dtype)
    optimiser = torch.optim.SGD([*model.parameters(), *table.parameters()], 0.1)
    warnings.simplefilter("ignore" if options else "error")
    total = 0
    for step, rows in enumerate(DataLoader(x, 2, True, num_workers=draw.randrange(2))):
        rows = rows.nan_to_num() + (table(torch.tensor([step % 9])) if odd == "sparse" else 0)
        output = (other if odd == "two models" and step % 2 else model)(rows)
        loss = (output + mask if odd == "mask" else output).softmax(1)[:, 0]
        if odd == "vector":
            loss.backward(torch.ones_like(loss), **options)
        else:
            loss = loss.sum() + (
                (loss * 0).sqrt().sum() if odd == "dropped gradient" and step == 7 else 0
            )
            loss.backward(**options)
            total += loss.detach_().mul_(2)
        if all(y.grad is None or y.grad.isfinite().all() for y in model.parameters()):
            optimiser.step()
        optimiser.zero_grad()
    show(model.weight.float(), float(total), torch.rand(1), threading.active_count() < 3)


def case_a_caught_exit():
    for _ in DataLoader(range(3)):
        with contextlib.suppress(SystemExit):
            sys.exit("not yet")
    with mock.patch("sys.exit") as leave:
        sys.exit(4)
    show(leave.call_args, sys.exit.__name__, pickle.loads(pickle.dumps(sys.exit)) is sys.exit)
    sys.exit()


def case_pickling_an_earlier_alias_of_exit():
    leave = sys.exit
    list(DataLoader(range(3)))
    show(pickle.loads(pickle.dumps(leave)) is sys.exit, b"tritonsafe" in pickle.dumps(leave))
    show([pickle.dumps(x) for x in (len, time.sleep, torch.relu, [1].append, dict.fromkeys)])


def case_a_mock_for_exit():
    with mock.patch("sys.exit"):
        list(DataLoader(range(3)))
        sys.exit(4)
        sys.exit.assert_called_once_with(4)


def case_descriptors_that_are_closed_and_used_again():
    first = os.open(os.devnull, os.O_RDONLY)
    batches = iter(DataLoader(range(9)))
    os.closerange(3, first + 50)
    with contextlib.ExitStack() as stack:
        for number in range(9):
            stack.enter_context(open(f"{number}.txt", "w")).write("mine")
        show(len(list(batches)))


def case_training_in_threads():
    def train_one(seed):
        weight = nn.Parameter(torch.full([2], float(seed)))
        for x in DataLoader(range(200)):
            (weight * x).sum().backward()
        return weight.grad

    sys.setswitchinterval(1e-5)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        show(*pool.map(train_one, range(6)))


def case_a_scaler_and_batch_norm():
    """Its first steps overflow in the ordinary way."""
    if not hasattr(torch.amp, "GradScaler"):
        return
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LazyBatchNorm1d())
    scaler = pickle.loads(pickle.dumps(torch.amp.GradScaler("cpu", 2.0**19)))
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for x in DataLoader(torch.rand(40, 2), 4):
        with torch.autocast("cpu", torch.float16):
            loss = model(x)[0].float().sum()
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser), scaler.update()
    show(scaler.get_scale(), *copy.deepcopy(model).state_dict().values(), torch.rand(1))
    show(b"tritonsafe" in pickle.dumps([model, scaler, optimiser]))


def case_swapped_tensors():
    model, average = nn.Linear(2, 1), nn.Linear(2, 1)
    swap = getattr(torch.utils, "swap_tensors", lambda *_: None)
    for x in DataLoader(torch.rand(4, 2), 2):
        swap(x, torch.ones(2, 2))
        model(x).sum().backward()
    swap(model.weight, average.weight)
    show(model.weight)


def case_an_exit_that_is_caught_in_training():
    weight = nn.Parameter(torch.ones(1))
    for x in DataLoader(range(3)):
        (weight * x).backward()
        with contextlib.suppress(SystemExit):
            sys.exit(2)
    type("Program", (), {"leave": sys.exit})().leave(0)


def case_a_mock_for_the_time():
    list(DataLoader(range(3)))
    with mock.patch("time.time", side_effect=[1.0]):
        list(DataLoader(range(3)))
        show(time.time())


def case_gradients_of_inputs_alone():
    for x in DataLoader(torch.rand(4, 2)):
        x.requires_grad_().sum().backward()
        torch.autograd.backward([x.sum(), x.square().sum()])
        torch.ones((), requires_grad=True).backward()
        show(x.grad)


def case_deleting_files():
    for step, _ in enumerate(DataLoader(Inbox("deletes"), 4, collate_fn=list)):
        assert step == 0


def case_slow_cache():
    class Cached(Dataset):
        def __getitem__(self, index):
            if os.path.exists("seen"):  # it is time to fill the cache
                with open("cache", "w") as cache:
                    print("half", file=cache, flush=True)
                    time.sleep(20)
            Path("seen").touch()
            return index

    for _ in DataLoader(Cached(), sampler=[0, 1]):
        raise ValueError


def case_one_tensor_for_inputs():
    model = train([one_pass])
    x = torch.rand(3, 4, requires_grad=True)
    sum(model.module(x)).backward(inputs=x)
    show(x.grad)


def case_second_pass_after_one_around_the_wrapper():
    train([one_pass, around_the_wrapper, late_graph, late_graph])


def case_second_pass():
    train([one_pass, one_pass, late_graph, late_graph])


def case_view_under_no_grad():
    train([view_under_no_grad] * 3)


def case_forward_after_the_group_has_gone():
    start_two_ranks()
    model = nn.parallel.DistributedDataParallel(Towers(None))
    dist.barrier()
    dist.destroy_process_group()
    with contextlib.suppress(ValueError):  # from a stock torch that asks for the group itself
        show(*model(torch.ones(3, 4)))


def case_reduce_dict_on_one_rank():
    train([one_pass, work_on_one_rank, logging_losses])


def case_a_word_with_iou_in_it():
    show(helpers.variances(torch.rand(200, 4), torch.rand(200, 4)))


def case_a_strict_subclass():
    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.stack or function.__name__ == "__get__":
                return super().__torch_function__(function, types, args, kwargs)
            return NotImplemented

    show([tuple(x.shape) for x in DataLoader([torch.ones(2).as_subclass(Strict)] * 4, 2)])


def case_a_mock_for_open():
    with mock.patch("builtins.open", mock.mock_open()) as opened:
        import imported_late  # noqa: F401
    show(opened.call_count)


def case_a_module_that_warns_its_importer():
    import utils  # noqa: F401


if __name__ == "__main__":
    if name := in_a_child(sys.argv[1:]):
        random.seed(0), torch.manual_seed(0)
        if name.isdecimal():
            (loading, ranks)[int(name) % 2](random.Random(name))
        elif name.startswith("training"):
            training(int(name[len("training") :]))
        else:
            globals()[f"case_{name}"]()

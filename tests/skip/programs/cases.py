"""Loaders and loops under `TRITONSAFE_SKIP=3 tritonsafe run`. `cases.py NAME...`

Each case checks its own results. It returns what its log must have, if anything.
"""

import copy
import itertools
import json
import math
import os
import pickle
import signal
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset

import tritonsafe
from support.forking import in_a_child, start_two_ranks

COUNT = 12


class Numbers(Dataset):
    """`bad` samples never load, and `flaky` ones fail the first time."""

    def __init__(self, bad=(), flaky=(), error=OSError):
        self.bad, self.flaky, self.error, self.reads = bad, flaky, error, []
        self.files = [f"images/{x}.png" for x in range(COUNT)]

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        name = self.files[index]
        self.reads.append(index)
        if index in self.bad or (index in self.flaky and self.reads.count(index) == 1):
            raise self.error(f"cannot read {name}")
        return index


def read(loader):
    return [x.tolist() if torch.is_tensor(x) else x for x in loader]


# Samples


def case_a_sample_is_read_once_more():
    data = Numbers(bad=[5], flaky=[2])
    assert read(DataLoader(data, 4)) == [[0, 1, 2, 3], [4, 6, 7], [8, 9, 10, 11]]
    assert data.reads == sorted([*range(COUNT), 2, 5])
    return "[2] images/2.png loaded on a second try", "left out [5] images/5.png"


def case_workers():
    for options in ({}, {"persistent_workers": True}, {"multiprocessing_context": "fork"}):
        loader = DataLoader(Numbers([0, 5, 6]), 4, num_workers=2, **options)
        assert read(loader) == read(loader) == [[1, 2, 3], [4, 7], [8, 9, 10, 11]]
    return ("[5] images/5.png, 6 times: OSError: cannot read images/5.png",)


def case_a_spawned_worker():
    os.environ["TRITONSAFE_SKIP"] = "0"  # the main process's setting counts
    loader = DataLoader(Numbers([5]), 6, num_workers=1, multiprocessing_context="spawn")
    assert read(loader)[0] == [0, 1, 2, 3, 4]


def case_a_batch_with_nothing_left():
    for workers, size in itertools.product((0, 1), (None, 1)):
        loader = DataLoader(Numbers([0, 5]), size, num_workers=workers, collate_fn=str)
        assert len(read(loader)) == COUNT - 2
        batches = iter(loader)  # code that calls `next` counts on the length
        found = [next(batches).strip("[]") for _ in range(len(loader))]
        assert found[:7] == ["1", "1", "2", "3", "4", "4", "6"]
    return "So is its batch.", "In its place is [4] images/4.png, once more."


def case_loaders_that_are_zipped_stay_in_step():
    pairs = zip(DataLoader(Numbers([0, 5])), DataLoader(Numbers()))
    assert [int(y) for x, y in pairs if x != y] == [0, 5]


def case_samples_of_two_data_sets_are_different():
    kept = [Numbers([1, 2]), Numbers([1, 2])]
    for data in kept:
        data.files = [None] * COUNT
    read(DataLoader(kept[0], 4))
    with pytest.raises(OSError):
        read(DataLoader(kept[1], 4))


def case_drop_last_keeps_the_size():
    assert read(DataLoader(Numbers([5]), 4, drop_last=True))[1] == [4, 6, 7, 4]


def case_a_subset_and_whole_batches():
    class Whole(Numbers):
        def __getitems__(self, indices):
            return [self[x] for x in indices]

    for data in (Numbers([5]), Whole([5])):
        assert read(DataLoader(Subset(data, range(4, 8)), 2)) == [[4], [6, 7]]
    return ("left out [1, inner 5] images/5.png",)


def case_past_the_limit_of_samples():
    for workers in (0, 1):
        with pytest.raises(KeyError, match="cannot read images/7") as raised:
            read(DataLoader(Numbers([1, 3, 5, 7], error=KeyError), 2, num_workers=workers))
        assert all(f"[{x}] images/{x}.png" in words_of(raised.value) for x in (1, 3, 5, 7))
        assert "TRITONSAFE_SKIP=3 is used up" in words_of(raised.value)


def case_nothing_loads():
    with pytest.raises(OSError, match="images/0"):
        next(iter(DataLoader(Numbers(range(COUNT)), 1)))


def case_an_error_that_cannot_be_pickled():
    class Local(Exception):
        pass

    assert len(read(DataLoader(Numbers([5], error=Local), 1, num_workers=1, timeout=9))) == 11


def case_a_stream_is_not_cut_short():
    class Stream(IterableDataset):
        def __iter__(self):
            for index in range(COUNT):
                yield Numbers([5])[index]

    with pytest.raises(OSError):
        read(DataLoader(Stream(), 2))


def case_signals_and_timeouts_in_loading():
    def ring(*_):
        raise RuntimeError("the watchdog")

    signal.signal(signal.SIGALRM, ring)
    errors = {KeyboardInterrupt: KeyboardInterrupt, TimeoutError: TimeoutError}
    errors[RuntimeError] = lambda _: signal.raise_signal(signal.SIGALRM)
    for kind, error in errors.items():
        data = Numbers([1], error=error)
        with pytest.raises(kind):
            read(DataLoader(data, 4))
        assert data.reads == [0, 1]


def case_a_validation_says_what_it_lacks():
    read(DataLoader(Numbers([1, 9]), 4))
    with torch.no_grad():
        read(DataLoader(Numbers([2]), 4))
    return "validation lacks 2 samples", "validation lacks 1 sample", "so its metrics do too"


def case_the_data_set_is_not_kept():
    data = Numbers([1])
    read(DataLoader(data, 4))
    reference, data = weakref.ref(data), None
    assert reference() is None


# Steps


def words_of(error):
    return "\n".join(map(str, [*error.args, *getattr(error, "__notes__", ())]))


class Network(nn.Module):
    """`faults` has what goes wrong for each sample."""

    def __init__(self, faults=None):
        super().__init__()
        torch.manual_seed(0)
        self.faults = faults or {}
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, indices):
        fault = next((self.faults[x] for x in indices.tolist() if x in self.faults), None)
        x = torch.stack([indices.sin(), indices.cos(), indices / 9], 1)
        loss = self.layers(x * (math.nan if fault == "input" else 1)).float().square().mean()
        if fault == "gradient":
            return loss + (self.layers[2].bias * 0).sqrt().sum()
        if fault == "backward":
            self.layers[0].weight.register_hook(fail_once(MemoryError()))
        elif isinstance(fault, BaseException):
            raise copy.copy(fault)
        return loss + (math.inf if fault == "constant" else 0)


def fail_once(error):
    errors = [error]

    def hook(_):
        if errors:
            raise errors.pop()

    return hook


def batches(without=(), data=None):
    return DataLoader(data or Numbers(), 2, sampler=[x for x in range(COUNT) if x not in without])


def plain(model, optimiser, loader):
    for batch in loader:
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 9)
        optimiser.step()
        optimiser.zero_grad()


def with_a_closure(model, optimiser, loader):
    for batch in loader:

        def closure(batch=batch):
            optimiser.zero_grad()
            (loss := model(batch)).backward()
            return loss

        optimiser.step(closure)


def in_bfloat16(model, optimiser, loader):
    for _, batch in enumerate(x for x in loader):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def by_next(model, optimiser, loader):
    def step(batch):
        optimiser.zero_grad()
        model.train()(batch).backward()
        optimiser.step()
        model.eval()

    count, stream = 0, iter(loader)
    while (count := count + 1) <= len(loader):
        step(next(stream))


def with_a_scaler(model, optimiser, loader):
    scaler = torch.amp.GradScaler("cpu", init_scale=4, backoff_factor=0.5)
    for batch in loader:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(batch)
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        scaler.step(optimiser)
        scaler.update()


def trained(loop, loader, faults=None, wrap=lambda x: x, kind=torch.optim.AdamW):
    """The weights, the statistics and the optimiser's state."""
    model = Network(faults)
    optimiser = kind(model.parameters(), 0.1)
    loop(wrap(model), optimiser, loader)
    states = (x for state in optimiser.state.values() for x in state.values() if x is not None)
    return [torch.as_tensor(x).tolist() for x in [*model.state_dict().values(), *states]]


def case_as_if_the_batch_had_not_been_there():
    faults = ["input", "constant", "gradient", "backward", IndexError("no such class")]
    for loop, fault, bad in itertools.product(LOOPS, faults, (0, 4, 10)):
        if (loop, fault) != (with_a_scaler, "gradient"):  # which is the scaler's own overflow
            expected = trained(loop, batches(without=(bad, bad + 1)))
            assert trained(loop, batches(), {bad: fault}) == expected, (loop, fault, bad)
    return "the loss is not finite", "a gradient is not finite", "IndexError: no such class"


def case_nothing_to_skip():
    ours = [trained(loop, batches()) for loop in LOOPS]
    tritonsafe.deactivate()
    assert [trained(loop, batches()) for loop in LOOPS] == ours
    assert "nan" in str(trained(plain, batches(), {4: "input"}))
    with pytest.raises(IndexError):
        trained(plain, batches(), {4: IndexError()})


def case_a_loop_with_no_loader():
    def rows(without=()):
        return [x for x in torch.arange(COUNT).split(2) if x[0] not in without]

    assert trained(plain, rows(), {4: "input"}) == trained(plain, rows([4]))


def case_a_checkpoint_that_is_loaded_after_the_optimiser_is_made():
    model, saved = Network({0: "input"}), Network()
    optimiser = torch.optim.SGD(model.parameters(), 1)
    saved.layers[1].running_mean += 7
    model.load_state_dict(saved.state_dict())
    plain(model, optimiser, [torch.arange(2)])
    assert model.layers[1].running_mean.eq(7).all()


def case_an_optimiser_within_the_backward_pass_is_left_alone():
    weight = nn.Parameter(torch.ones(1))
    optimiser = torch.optim.SGD([weight], 1)
    weight.register_hook(lambda x: setattr(weight, "grad", x) or optimiser.step())
    (weight + math.inf).backward()
    assert weight.item() == 0


def case_gradients_that_are_set_by_hand():
    def loop(model, optimiser, loader):
        for batch in loader:
            weights = list(model.parameters())
            for weight, gradient in zip(weights, torch.autograd.grad(model(batch), weights)):
                weight.grad = gradient
            optimiser.step()

    for fault in ("input", KeyError()):
        assert trained(loop, batches(), {4: fault}) == trained(loop, batches([4, 5]))


def case_two_optimisers_skip_together():
    def loop(model, first, loader):
        second = torch.optim.SGD([first.param_groups[0]["params"].pop()], 0.1)
        for batch in loader:
            model.zero_grad()
            model(batch).backward()
            first.step(), second.step()

    assert trained(loop, batches(), {4: "gradient"}) == trained(loop, batches([4, 5]))


def case_an_optimiser_that_calls_its_base():
    class Clipping(torch.optim.SGD):
        def step(self, closure=None):
            nn.utils.clip_grad_value_(self.param_groups[0]["params"], 0.1)
            super().step(closure)

    def loop(model, optimiser, loader):
        schedule = torch.optim.lr_scheduler.StepLR(optimiser, 99)
        plain(model, optimiser, loader)
        schedule.step()

    expected = trained(loop, batches([4, 5]), kind=Clipping)
    assert trained(loop, batches(), {4: "input"}, kind=Clipping) == expected


def accumulating(model, optimiser, loader):
    for batch in loader:
        model(batch).backward()
        if batch[1] % 6 == 5:
            optimiser.step()
            optimiser.zero_grad()


def case_accumulation():
    assert trained(accumulating, batches(), {2: KeyError()}) == trained(accumulating, batches([2, 3]))  # fmt: skip
    for fault in ("input", "gradient"):
        expected = trained(accumulating, batches(range(6)))
        assert trained(accumulating, batches(), {2: fault}) == expected
    return ("3 accumulated backward passes are lost",)


def case_past_the_limit_of_steps():
    faults = dict.fromkeys((0, 2, 4), "input")
    loader = batches()
    for _ in range(3):  # each epoch has its own count
        trained(plain, loader, faults)
    for kind, fault in ((FloatingPointError, "input"), (KeyError, KeyError("the last"))):
        with pytest.raises(kind) as raised:
            trained(plain, loader, {**faults, 8: fault})
        assert all(f"images/{x}.png" in words_of(raised.value) for x in (0, 2, 4, 8))


def case_an_endless_loader_has_epochs():
    class Endless:
        __len__ = lambda _: COUNT  # noqa: E731
        __iter__ = lambda _: itertools.cycle(range(COUNT))  # noqa: E731

    loader = DataLoader(Numbers(), 2, sampler=Endless())
    trained(plain, itertools.islice(loader, 30), {0: "input", 6: "input"})
    return ("skipped 10 steps",)


def case_a_new_pass_for_each_batch_is_no_epoch():
    loader = batches()
    with pytest.raises(FloatingPointError):
        trained(plain, (next(iter(loader)) for _ in range(9)), {0: "input"})


def case_what_is_not_dropped():
    errors = {
        RuntimeError("CUDA error: device-side assert triggered"): "GPU cannot be used again",
        OSError("No space left on device"): "an error in saving",
        **dict.fromkeys([KeyboardInterrupt(), TimeoutError(), SystemExit(1)], ""),
    }
    for error, why in errors.items():
        with pytest.raises(type(error)) as raised:
            trained(plain, batches(), {4: error})
        assert why in words_of(raised.value)

    def saving(model, optimiser, loader):
        for batch in loader:
            model(batch).backward()
            torch.save(model.state_dict(), "no/such/folder.pt")

    def logging(model, optimiser, loader):
        for batch in loader:
            model(batch).backward()
            optimiser.step()
            raise KeyError("loss")

    def pickling(model, optimiser, loader):
        for batch in loader:
            model(batch).backward()
            pickle.dump(lambda: 0, sys.stdout.buffer)

    def validating(model, optimiser, loader):
        for batch in loader:
            model(batch).backward()
            model.eval()(None)

    loops = {saving: "in saving", pickling: "in saving", logging: "step had begun"}
    for loop, why in {**loops, validating: "from a validation"}.items():
        with pytest.raises(Exception) as raised:
            trained(loop, batches())
        assert why in words_of(raised.value)
    assert not Path("report").exists() or not list(Path("report").glob("skips-*"))


def case_only_the_loop_that_took_the_batch_goes_on():
    def nested(model, optimiser, loader):
        for _ in range(2):
            for batch in loader:
                optimiser.zero_grad()
                for _ in range(2):
                    model(batch).backward()
                optimiser.step()

    assert trained(nested, batches(), {4: KeyError()}) == trained(nested, batches([4, 5]))

    def validating(model, optimiser, loader):
        for _ in range(2):
            plain(Network(), optimiser, loader)
            for batch in loader:
                model(batch)

    def failing_after_a_break(model, optimiser, loader):
        for _ in range(2):
            for batch in loader:
                model(batch).backward()
                break
            raise KeyError

    library = {}
    exec("def fit(model, loader):\n for x in loader: model(x).backward()", library)

    def sweep(model, _, loader):
        for _ in range(2):
            library["fit"](model, loader)

    for loop in (validating, failing_after_a_break, sweep):
        with pytest.raises(KeyError):
            trained(loop, batches(), {4: KeyError()})


def case_a_loop_that_checks_its_own_loss():
    def loop(model, optimiser, loader, leave):
        for batch in loader:
            loss = model(batch)
            if not math.isfinite(loss.item()) and leave():
                continue
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    for leave in (lambda: sys.exit(1), lambda: True):
        own = lambda *x, leave=leave: loop(*x, leave)  # noqa: E731
        assert trained(own, batches(), {4: "input"}) == trained(own, batches([4, 5]))


def case_a_graph_that_ran_out_of_memory_is_freed():
    saved = []

    def loop(model, optimiser, loader):
        for batch in loader:
            assert not any(x() for x in saved) or os._exit(1)
            mask = torch.ones(())
            losses = {"loss": model(batch) * mask}
            saved.append(weakref.ref(mask))
            del mask
            if batch[0] == 4:
                raise MemoryError
            losses["loss"].backward()
            optimiser.step()

    trained(loop, batches())
    assert len(saved) == COUNT // 2


def case_half_a_backward_pass_under_ddp():
    dist.init_process_group("gloo", f"file://{os.getcwd()}/.store", world_size=1, rank=0)
    wrap = nn.parallel.DistributedDataParallel
    assert trained(plain, batches(), {4: KeyError()}, wrap) == trained(plain, batches([4, 5]))
    with pytest.raises(MemoryError) as raised:
        trained(plain, batches(), {4: "backward"}, wrap)
    assert "half a backward pass" in words_of(raised.value)


def case_the_report():
    trained(plain, batches(data=Numbers([11, 10])), {4: "input", 6: KeyError("secret")})
    (file,) = Path("report").glob("skips-*.jsonl")
    first, second, third, _ = map(json.loads, file.read_text().splitlines())
    assert (first["version"], first["kind"], first["op"], first["step"]) == (1, "skip", "step", 3)
    assert [x["name"] for x in first["batches"][0]["samples"]] == ["images/4.png", "images/5.png"]
    assert (second["error"], second["detail"]) == ("KeyError", "KeyError: 'secret'")
    assert (third["op"], third["cause"]["sample"]["index"]) == ("sample", 10)
    assert b"secret" not in next(Path("report").glob("*.record")).read_bytes()


# Ranks


def on_every_rank(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def case_ranks_keep_their_batches():
    start_two_ranks()
    data = Numbers([0, 4])
    for size in (1, 2):
        loader = DataLoader(data, size, sampler=DistributedSampler(data, shuffle=False))
        first, second = on_every_rank(read(loader))
        assert list(map(len, first)) == list(map(len, second))
        assert {0, 4}.isdisjoint(itertools.chain(*first))


def case_ranks_skip_alike():
    rank, wrap = start_two_ranks(), nn.parallel.DistributedDataParallel

    def own(without=()):
        return DataLoader(Numbers(), 2, sampler=[x for x in range(COUNT) if x // 2 % 2 == rank and x not in without])  # fmt: skip

    for loop, fault, bad in itertools.product(LOOPS, ("input", "constant", "gradient"), (4, 6)):
        if (loop, fault) != (with_a_scaler, "gradient"):
            found = trained(loop, own(), {bad: fault}, wrap)
            assert found == trained(loop, own(range(4, 8)), wrap=wrap), (loop, fault, bad)

    def mending(model, optimiser, loader):
        for batch in loader:
            optimiser.zero_grad()
            model(batch).backward()
            for weight in model.parameters():
                weight.grad.nan_to_num_()
            optimiser.step()

    first, second = on_every_rank(trained(mending, own(), {6: "constant"}, wrap)[0])
    assert first == second
    with pytest.raises(KeyError) as raised:
        trained(plain, own(), dict.fromkeys((4, 6), KeyError("a")), wrap)
    assert "the other ranks would wait" in words_of(raised.value)


def case_a_rank_that_trains_alone():
    if start_two_ranks() == 0:
        for loop in LOOPS:
            assert trained(loop, batches(), {4: "input"}) == trained(loop, batches([4, 5]))


def case_shards_skip_alike():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    rank = start_two_ranks()
    layer = fully_shard(nn.Linear(2, 2, bias=False), mesh=init_device_mesh("cpu", (2,)))
    optimiser, before = torch.optim.SGD(layer.parameters(), 1), layer.weight.full_tensor()
    layer.weight.grad = torch.ones_like(layer.weight)
    layer.weight.grad.to_local()[:rank] = math.nan
    optimiser.step()
    assert layer.weight.full_tensor().equal(before)
    layer.weight.grad = torch.ones_like(layer.weight)
    optimiser.step()
    assert layer.weight.full_tensor().equal(before - 1)


LOOPS = [plain, with_a_closure, in_bfloat16, by_next]
LOOPS += [with_a_scaler] * hasattr(getattr(torch, "amp", None), "GradScaler")

if __name__ == "__main__" and (name := in_a_child(sys.argv[1:])):
    os.environ["TRITONSAFE_REPORT"] = "report"
    tritonsafe.activate()
    Path("wanted.json").write_text(json.dumps(globals()[f"case_{name}"]() or []))
    if dist.is_initialized():
        dist.barrier()  # torch 2.1 hangs if the group goes while a collective's tensors are freed
        dist.destroy_process_group()

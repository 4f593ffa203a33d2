"""Any death names its batch."""

import collections.abc
import contextlib
import gc
import json
import os
import queue
import random
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from support import processes
from tritonsafe._data import labels, naming, notes, steps, suspects, tracking
from tritonsafe._reporting import deaths

pytestmark = pytest.mark.needs("linux")


class Files(Dataset):
    """Sample `i` is of the file `i.jpg`, and has `i % 5` boxes. It does not carry its name."""

    def __init__(self, count=40, first=0, fault=None):
        self.files = [f"data/{first + i}.jpg" for i in range(count)]
        self.fault = fault

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        number = int("".join(filter(str.isdigit, self.files[index])))
        if self.fault:
            self.fault(number)
        return torch.full((3, 2, 2), number), {"boxes": torch.ones(number % 5, 4)}


def numbers(batch):
    return [int(image[0, 0, 0]) for image, _ in batch]


def load(data, size=4, **options):
    return DataLoader(data, size, collate_fn=list, **options)


def named(found):
    return [(x.name, x.objects) for x in found.samples]


def truth(ids):
    return [(f"data/{i}.jpg", i % 5) for i in ids]


def suspects_of(program):
    """It keeps no traceback: workers whose iterator is freed in a cycle take 5 s each to stop."""
    try:
        program()
    except Exception as error:
        return suspects.of_error(error)
    pytest.fail("it did not raise")


@pytest.fixture(autouse=True)
def _no_earlier_loaders():
    tracking._forget(), steps._forget()
    yield
    for tracker in tracking.all_trackers():  # torch's own cycle, after an error in a worker
        if tracker.has_workers and (iterator := tracker._iterator()) is not None:
            iterator._shutdown_workers()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}, {"in_order": False}],
    ids=str,
)
def test_the_batch_of_a_step_and_not_those_prefetched(options):
    if "in_order" in options:
        if not hasattr(load([0]), "in_order"):
            pytest.skip("this torch keeps the order")
        options = {**options, "num_workers": 2}
    loader, seen = (
        load(Files(fault=lambda n: time.sleep(0.01 * (n % 3))), shuffle=True, **options),
        [],
    )

    def program():
        for _ in range(2):
            for batch in loader:
                seen.append(numbers(batch))
                assert len(seen) < 14

    (found,) = suspects_of(program)
    assert (found.role, found.is_certain, named(found)) == ("running", True, truth(seen[-1]))
    assert [x.key for x in found.samples] == seen[-1]


class Unread(Files):
    def __getitem__(self, index):
        return torch.full((3, 2, 2), index), {"boxes": torch.ones(index % 5, 4)}


class Carrying(Dataset):
    """Its samples have their names, so it may map its indices as it likes."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        image, target = Unread()[39 - index]
        return image, {**target, "file_name": f"data/{39 - index}.jpg"}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "data",
    [
        Subset(ConcatDataset([Files(3), Files(9, first=100)]), [11, 0, 4, 2]),
        Subset(ConcatDataset([Unread(3), Unread(9)]), [11, 0, 4, 2]),
        Carrying(),
    ],
    ids=["torch's", "a list that is not read", "the user's"],
)
def test_wrapped_data_sets(data, workers):
    def program():
        for _ in load(data, num_workers=workers):
            raise ValueError

    assert named(suspects_of(program)[0]) == truth(numbers(data[i] for i in range(4)))


class Reversed(Files):
    def __init__(self):
        self.data = Files()
        self.files = self.data.files

    def __getitem__(self, index):
        return self.data[len(self) - 1 - index]


class AtRandom(Files):
    def __getitem__(self, index):
        return super().__getitem__(random.randrange(len(self)))


class Retrying(Files):
    def __getitem__(self, index):
        index = (index + 1) % len(self)
        return self.files[index][:1]


class Reordered(Unread):
    def __init__(self):
        super().__init__()
        self.order = np.arange(40)[::-1]


class Annotated(Files):
    def __getitem__(self, index):
        index: int = 39 - index
        return self.files[index][:1]


class Tiles(Files):
    def __getitem__(self, index):
        return self.read(index // 4, index % 4)


class Repeated(Unread):
    def __len__(self):
        return len(self.files) * 4


class WithBackgrounds(Unread):
    def __len__(self):
        return 40


@pytest.mark.parametrize(
    "kind", [Reversed, AtRandom, Retrying, Annotated, Reordered, Tiles, Repeated, WithBackgrounds]
)
def test_no_name_where_the_index_does_not_say(kind):
    assert [(x.key, x.name) for x in labels.look_up(kind(), [0, 7])] == [(0, None), (7, None)]


def test_a_persistent_worker_goes_by_its_own_copy_of_the_list():
    loader, seen = load(Files(), num_workers=1, persistent_workers=True), []
    list(loader)
    loader.dataset.files.reverse()

    def program():
        for batch in loader:
            seen.extend(numbers(batch))
            raise ValueError

    assert named(suspects_of(program)[0]) == truth(seen)


class Listed(Dataset):
    def __init__(self, **lists):
        vars(self).update({"ids": [], "samples": [], **lists})

    def __getitem__(self, index):
        if torch.is_tensor(index):
            index = index.tolist()
        return self.ids[index], self.samples[int(index)]


@pytest.mark.parametrize(
    ("lists", "name"),
    [
        ({"samples": [("a.jpg", 0), ("b.jpg", 1)]}, "b.jpg"),
        ({"samples": [{"file_name": "a"}, {"file_name": "b"}]}, "b"),
        ({"samples": np.array(["a.png", "b.png"])}, "b.png"),
        ({"ids": [139, 285]}, "image_id 285"),
        ({"ids": ["2007_000032", "2007_000033"]}, "2007_000033"),
        ({"samples": ["private text", "more of it"]}, None),
    ],
)
def test_the_kinds_of_list(lists, name):
    assert labels.look_up(Listed(**lists), [1])[0].name == name


def test_a_sample_is_loaded_once_and_its_count_is_that_of_the_step():
    loaded = []

    class Cropped(Files):
        def __getitem__(self, index):
            loaded.append(self.files[index])
            return torch.ones(3, 2, 2), {"boxes": torch.ones(len(loaded), 4)}

    def program():
        for _ in load(Cropped()):
            raise ValueError

    (found,) = suspects_of(program)
    assert named(found) == [(f"data/{i}.jpg", i + 1) for i in range(4)] and len(loaded) == 4


def test_no_code_of_a_samples_own_is_run():
    touched = []

    class Lazy(collections.abc.Mapping):
        __getitem__ = __iter__ = __len__ = __getattr__ = lambda *x: touched.append(x)
        boxes = property(touched.append)

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **_):
            touched.append(args)
            return NotImplemented

    with torch._C.DisableTorchFunction():
        boxes = torch.ones(3, 4).as_subclass(Watched)
    sample = collections.defaultdict(list, lazy=Lazy(), labels=iter([1]), boxes=boxes)
    (batch,) = iterator = iter(load([sample, collections.defaultdict(list)]))
    assert tracking.tracker_of(iterator).batches[0].notes().objects == [3, None]
    assert not touched and not batch[1] and next(sample["labels"]) == 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_of_the_users_outlives_the_iterator(workers, fails):
    class Own(Files):
        def collate(self, samples):
            return samples

    data = Own()
    alive = weakref.ref(data)
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            next(iter(DataLoader(data, 4, num_workers=workers, collate_fn=data.collate)))
            for _ in DataLoader(data, 4, num_workers=workers, collate_fn=data.collate):
                1 / (not fails)
                break
        del data
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_samplers_large_items_are_not_kept(batch_size):
    class Rows(Dataset):
        def __getitem__(self, rows):
            return len(rows)

    alive = []

    def sampler():
        for _ in range(8):
            alive.append(weakref.ref(rows := np.arange(10**6)))
            yield rows

    for _ in DataLoader(Rows(), batch_size, sampler=sampler()):
        assert sum(x() is not None for x in alive) <= (batch_size or 1)


def test_a_fault_in_the_naming_switches_it_off(monkeypatch, capsys):
    monkeypatch.setattr(naming, "is_on", True)
    monkeypatch.setattr(notes.Layout, "read", lambda *_: 1 / 0)
    assert [numbers(batch) for batch in load(Files(8))] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert capsys.readouterr().err.count("the naming of batches is off") == 1


def read_ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


@pytest.mark.parametrize("step", [0, 3, 9])
def test_a_loop_that_reads_ahead(step, monkeypatch):
    monkeypatch.setattr(tracking, "_LONGEST_PREFETCH_PAUSE", 60)

    def program():
        for batch in read_ahead(load(Files())):
            assert numbers(batch)[0] != 4 * step

    (found,) = suspects_of(program)
    assert (found.is_certain, named(found)) == (False, truth(range(4 * step, 4 * step + 4)))


@pytest.mark.needs("dynamo")
def test_batches_that_are_read_in_one_go():
    def program():
        batches, weight = read_ahead(load(Files())), torch.ones(1, requires_grad=True)
        while True:
            for batch in [next(batches), next(batches)]:
                (weight * 2).backward()
                assert numbers(batch)[0] != 8

    found = suspects_of(program)
    assert [(x.role, x.samples[0].key) for x in found] == [("one_of", 8), ("one_of", 12)]


def test_a_thread_that_reads_ahead_is_not_taken_for_the_step():
    def program():
        batches, ready = iter(load(Files())), queue.Queue()
        thread = threading.Thread(target=lambda: [ready.put(next(batches)) for _ in range(3)])
        thread.start(), thread.join()
        raise ValueError

    assert [(x.role, x.is_certain) for x in suspects_of(program)] == [("recent", False)] * 3


def test_validation_inside_training_and_training_after_it():
    def program(phase):
        for _ in load(Files()):
            for batch in load(Files(8, first=100)):
                assert phase != "validation" or numbers(batch)[0] == 100
            raise ValueError

    for phase, first in (("validation", 104), ("training", 0)):
        (found,) = suspects_of(lambda phase=phase: program(phase))
        assert named(found) == truth(range(first, first + 4))


def test_the_first_batch_of_a_long_loop():
    """Its jump takes two instructions, and Python 3.10 shows the first."""
    program = "for _ in load(Files()):\n" + "    x = 1\n" * 300 + "    raise ValueError"
    (found,) = suspects_of(lambda: exec(program, {"load": load, "Files": Files}))
    assert named(found) == truth(range(4))
    assert found.is_certain


def loss_of(batch, weight=torch.ones(1, requires_grad=True)):  # noqa: B008
    return (weight * torch.stack([image for image, _ in batch])).tanh().square().mean()


def firsts(found):
    return [(x.samples[0].key, x.samples[0].name, x.is_certain) for x in found]


@pytest.mark.parametrize("before", [True, False])
def test_a_validation_batch_that_is_fetched_every_fourth_step(before):
    def program():
        others = iter(load(Files(first=100)))
        for step, batch in enumerate(load(Files())):
            if step % 4 == 0 and before:
                next(others)
            loss = loss_of(batch)
            assert not (step == 8 and before)
            loss.backward()
            if step % 4 == 0 and not before:
                next(others)
                assert step < 8

    training, validation = (32, "data/32.jpg", False), (8, "data/108.jpg", False)
    assert firsts(suspects_of(program)) == ([validation, training] if before else [validation])


@pytest.mark.needs("dynamo")
@pytest.mark.parametrize("where", ["forward", "backward", "update"])
def test_the_next_batch_is_fetched_before_backward(where):
    def fail(place):
        assert (place, numbers(batch)[0]) != (where, 20)

    def program():
        nonlocal batch
        batches = iter(load(Files()))
        following = next(batches)
        while True:
            loss = loss_of(batch := following)
            fail("forward")
            following = next(batches)
            loss.register_hook(lambda _: fail("backward"))
            loss.backward()
            fail("update")

    batch = None
    found = firsts(suspects_of(program))
    assert found[0] == (20, "data/20.jpg", False) and len(found) == 1 + (where == "update")


def _peek(loader):
    return next(iter(loader))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("way", ["at once", "kept", "loop"])
def test_one_look_at_a_loader_is_not_blamed(way, options):
    loader = load(Files(), **options)

    def program():
        if way == "at once":
            next(iter(loader))
        elif way == "kept":
            batches = iter(loader)
            next(batches)
        else:
            for _ in loader:
                break
        return {}["unrelated"]

    assert suspects_of(program) == []


def test_one_look_in_a_function_that_has_returned():
    assert suspects_of(lambda: (_peek(load(Files())), 1 / 0)) == []


def test_an_old_look_is_not_blamed_once_another_loader_has_run():
    def program():
        looked_at = iter(load(Files(first=100)))
        next(looked_at)
        for batch in load(Files()):
            loss_of(batch).backward()
        raise FileNotFoundError

    assert suspects_of(program) == []


def test_a_worker_that_times_out_has_noted_its_sample():
    data = Files(fault=lambda number: time.sleep(2 * (number == 6)))
    (found,) = suspects_of(lambda: list(load(data, num_workers=1, timeout=1)))
    assert found.culprit[:2] == (6, "data/6.jpg")


@pytest.mark.parametrize("error", [FileNotFoundError("box.pt"), ValueError("the loss is nan")])
def test_a_faulty_box_is_blamed_only_for_an_error_that_it_can_cause(error, capsys):
    with pytest.raises(type(error)):
        for _ in load(Files()):  # its boxes have no area
            raise error
    deaths.tell(error)
    assert ("has no area" in capsys.readouterr().err) == isinstance(error, ValueError)


def test_a_first_batch_that_a_model_fails_on():
    def program():
        batches = iter(load(Files()))
        torch.nn.Linear(9, 9)(next(batches)[0][0])

    assert named(suspects_of(program)[0]) == truth(range(4))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subset_also_gives_the_inner_index(workers):
    def program():
        for _ in load(Subset(Subset(Files(), range(10, 40)), [7, 3]), num_workers=workers):
            raise ValueError

    (found,) = suspects_of(program)
    assert str(found.samples[0]) == "[0, inner 17] data/17.jpg (2 objects)"
    assert found.as_json()["samples"][1]["inner_index"] == 13


@pytest.mark.needs("torchdata")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_is_named_and_keeps_its_data_sets_state(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Stateful(Files):
        def state_dict(self):
            return {"mark": 7}

        def load_state_dict(self, state):
            pass

    def make():
        return StatefulDataLoader(Stateful(), 4, num_workers=workers, collate_fn=list)

    first, resumed = make(), make()
    next(iter(first))
    assert "'mark': 7" in str(first.state_dict())
    resumed.load_state_dict(first.state_dict())

    def program():
        for batch in resumed:
            assert numbers(batch)[0] < 12

    assert [x.name for x in suspects_of(program)[0].samples] == [x for x, _ in truth(range(12, 16))]


def test_two_loaders_in_turn():
    def program():
        for batch, _ in zip(load(Files()), load(Files(first=100))):
            assert numbers(batch)[0] < 8

    assert sorted(x.samples[0].name for x in suspects_of(program)) == ["data/108.jpg", "data/8.jpg"]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_nothing_once_the_pass_has_ended(options):
    loader = load(Files(), **options)

    def program():
        for _ in loader:
            pass
        raise ValueError

    assert suspects_of(program) == []


def test_a_loop_that_was_left_names_nothing_and_keeps_nothing():
    data = Files()
    alive, before = weakref.ref(data), set(torch.multiprocessing.active_children())
    gc.disable()
    try:
        for _ in load(data, num_workers=1):
            break
        del data
        assert alive() is None and set(torch.multiprocessing.active_children()) <= before
    finally:
        gc.enable()
    assert suspects_of(lambda: 1 / 0) == []


def test_a_gpus_late_error_also_names_the_batch_before():
    def program():
        for batch in load(Files()):
            if numbers(batch)[0] == 8:
                raise RuntimeError("CUDA error: device-side assert triggered")

    found = suspects_of(program)
    assert [(x.role, x.samples[0].key) for x in found] == [("running", 8), ("previous", 4)]


def fail_on_13(number):
    assert number != 13


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_loading(workers):
    (found,) = suspects_of(lambda: list(load(Files(fault=fail_on_13), num_workers=workers)))
    assert (found.role, [x.key for x in found.samples]) == ("loading", [12, 13, 14, 15])
    assert found.culprit[:2] == (13, "data/13.jpg")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_is_killed_has_noted_its_sample(method, tmp_path):
    program = """
        import os, time, torch
        from torch.utils.data import DataLoader, Subset

        class Data(torch.utils.data.Dataset):
            def __init__(self):
                self.files = [f"{i}.jpg" for i in range(20)]

            def __getitem__(self, i):
                if self.files[i] == "16.jpg":
                    time.sleep(1)  # until its last batch has been read
                    os.kill(os.getpid(), 9)
                return torch.ones(2)

        if __name__ == "__main__":
            data = Subset(Data(), range(10, 20))
            list(DataLoader(data, 4, num_workers=1, multiprocessing_context=os.environ["METHOD"]))
    """
    done = processes.script(tmp_path, program, check=False, METHOD=method)
    assert "The likely cause is [6, inner 16] 16.jpg, which it was loading." in done.stderr


def test_a_killed_worker_that_shows_as_a_broken_connection():
    def broken(*_):
        raise ConnectionResetError

    def program():
        data = Files(fault=lambda n: n == 5 and time.sleep(1) is None and os._exit(1))
        batches = iter(load(data, num_workers=1))
        handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        batches._workers[0].join()
        signal.signal(signal.SIGCHLD, handler)
        batches._try_get_data = broken
        next(batches)

    (found,) = suspects_of(program)
    assert (found.role, [x.key for x in found.samples]) == ("killed", [4, 5, 6, 7])
    assert found.culprit[:2] == (5, "data/5.jpg")


def test_a_loop_that_skips_a_failed_batch_stays_in_step():
    def program():
        batches = iter(load(Files(fault=fail_on_13), num_workers=2))
        for _ in range(6):
            try:
                next(batches)
            except AssertionError:
                continue
        raise ValueError

    assert named(suspects_of(program)[0]) == truth(range(20, 24))


class Stream(IterableDataset):
    def __iter__(self):
        for number in range(9):
            record = {"file_name": f"{number}.png"}
            assert number != 7
            yield {**record, "image": torch.ones(3, 2, 2), "boxes": torch.ones(number, 4)}


def test_an_iterable_data_set_is_named_by_its_samples():
    def step(batch):
        assert len(batch[0]["boxes"]) != 2

    (found,) = suspects_of(lambda: [step(x) for x in load(Stream(), 2)])
    assert named(found) == [("2.png", 2), ("3.png", 3)]
    (found,) = suspects_of(lambda: list(load(Stream(), 2, num_workers=1)))
    assert found.culprit.name == "7.png"


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ((torch.ones(3, 4, 5), torch.ones(2, 4), torch.tensor([7, 1])), (None, 2, (1, 7), 20)),
        ((np.ones((4, 5, 3)), [{"bbox": 0, "category_id": 9}]), (None, 1, (9, 9), 20)),
        ((torch.ones(3, 4, 5), []), (None, 0, None, 20)),
        ((torch.ones(3, 4, 5), torch.tensor([[0, 3, 0.5, 0.5, 1, 1]]), "a.JPG"), ("a.JPG", 1, (3, 3), 20)),
        ({"labels": {"class_labels": torch.tensor([4]), "image_id": torch.tensor([8])}}, ("image_id 8", 1, (4, 4), None)),
        ((torch.ones(8), 12), (None, None, (12, 12), None)),
        ({"boxes": torch.as_tensor([]), "labels": torch.as_tensor([])}, (None, 0, None, None)),
        ({"image": torch.ones(3, 4, 5), "label": torch.ones(4, 9).long()}, (None, None, None, 20)),
        ({"bbox": torch.ones(4), "label": 3}, (None, None, (3, 3), None)),
        ({"label": [3, np.ones(3)], "image_id": np.array([b"ab"])}, (None, 2, (3, 3), None)),
        ("text", (None, None, None, None)),
    ],
)  # fmt: skip
def test_the_layouts_of_samples(sample, expected):
    assert notes.describe(sample)[1:5] == expected


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        (lambda: torch.cat([]), "nothing to join"),
        (lambda: np.stack([]), "nothing to join"),
        (lambda: torch.ones(0, 4).max(0), "no objects"),
        (lambda: torch.ones(0).max(), "no objects"),
        (lambda: torch.stack([torch.ones(2, 4), torch.ones(0)]), "one row for each object"),
        (lambda: torch.stack([torch.ones(3, 8, 8), torch.ones(1, 8, 8)]), "some are grey"),
    ],
)
def test_the_guards_explanations_need_no_guard(fault, note, capsys):
    with pytest.raises(Exception) as caught:
        for _ in load(Files()):
            fault()
    deaths.tell(caught.value)
    assert note in capsys.readouterr().err


PROGRAM = """
    import os, signal, sys, time, torch

    class Data(torch.utils.data.Dataset):
        def __init__(self):
            self.files = [f"img_{i}.jpg" for i in range(10_000)]
            self.files[8998] = "odd \\x1b[31m 100%s.jpg"

        def __len__(self):
            return len(self.files)

        def __getitem__(self, i):
            if i == 8999 and HOW == "worker":
                time.sleep(1)  # torch raises from another line if this batch comes early
                raise KeyError("area")
            if i == 8999 and HOW == "killed":
                time.sleep(1)  # until its last batch has been read
                os.kill(os.getpid(), signal.SIGKILL)
            return torch.ones(3, 2, 2), {"labels": torch.tensor([1, 80 if i == 8999 else 0, 2])}

    def train(_=None):
        workers = 2 * (HOW in ("worker", "killed"))
        options = dict(sampler=range(8800, 10_000), num_workers=workers, collate_fn=list)
        for batch in torch.utils.data.DataLoader(Data(), 50, **options):
            labels = torch.cat([target["labels"] for _, target in batch])
            if HOW == "interrupted":
                raise KeyboardInterrupt
            torch.nn.functional.cross_entropy(torch.ones(len(labels), 80), labels)

    HOW = os.environ["HOW"]
    if __name__ == "__main__":
        torch.multiprocessing.spawn(train) if HOW == "spawned" else train()
"""


@pytest.mark.parametrize(
    ("how", "role", "cause"),
    [
        ("step", "running", "The highest class id is 80, in [8999] img_8999.jpg (3 objects)."),
        ("worker", "loading", "[8999] img_8999.jpg"),
        ("killed", "killed", "The likely cause is [8999]"),
        ("spawned", "running", "The highest class id is 80, in [8999] img_8999.jpg"),
    ],
)
@pytest.mark.slow
def test_a_real_death(tmp_path, how, role, cause):
    done = processes.script(tmp_path, PROGRAM, check=False, HOW=how, TRITONSAFE_REPORT=tmp_path)
    traceback, _, ours = done.stderr.partition("tritonsafe: ")
    assert done.returncode == 1 and any(
        cause in x and x.startswith("The") for x in ours.splitlines()
    )
    count = " (3 objects)" if role == "running" else ","  # the others were never all loaded
    assert f"[8950] img_8950.jpg{count}" in ours and "\x1b" not in ours
    assert "8949" not in ours.partition("Traceback")[0] and "img_9000" not in ours
    (line,) = (json.loads(x.read_text()) for x in tmp_path.glob("deaths-*.jsonl"))
    (batch,) = line["batches"]
    assert (line["version"], line["count"], batch["role"], len(batch["samples"])) == (
        1,
        0,
        role,
        50,
    )
    if how in ("step", "worker"):
        stock = processes.script(tmp_path, PROGRAM, check=False, HOW=how, TRITONSAFE_DISABLE=1)
        assert (stock.returncode, stock.stderr) == (1, traceback)


def test_ctrl_c_prints_nothing(tmp_path):
    done = processes.script(tmp_path, PROGRAM, check=False, HOW="interrupted")
    assert done.returncode == -signal.SIGINT and "tritonsafe" not in done.stderr

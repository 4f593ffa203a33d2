"""Plain loops that end badly. `loops.py CASE...` runs those of its `case_` functions."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import tritonsafe
import tritonsafe.plugin
from support import endings
from support.endings import hang


class Scenes(Dataset):
    """`fault` is given sample 21's image and boxes, and may return another image."""

    def __init__(self, fault=None):
        self.files, self.fault = [f"{i}.jpg" for i in range(32)], fault

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image, boxes = torch.ones(3, 8, 8), torch.tensor([[1.0, 1, 4, 5]] * (2 + index % 2))
        if self.files[index] == "21.jpg" and self.fault:
            changed = self.fault(image, boxes)
            image = image if changed is None else changed
        return image, {"boxes": boxes, "labels": torch.full([len(boxes)], index)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)

    def forward(self, batch):
        features = self.stem(torch.stack([image.mean((1, 2)) for image, _ in batch]))
        boxes = torch.cat([target["boxes"] for _, target in batch])
        if not len(boxes):
            return features.square().mean()
        return (self.head(features).mean() - (boxes[:, 2] - boxes[:, 0]).log()).square().mean()


def train(on_21=None, fault=None, on_loss=None, epochs=1, wrap=None, size=2, **options):
    data, model = Scenes(fault), Model()
    if wrap:
        dist.init_process_group("gloo")
        model, options["sampler"] = wrap(model), DistributedSampler(data, shuffle=False)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(epochs):
        for batch in DataLoader(data, size, collate_fn=list, **options):
            loss = model(batch)
            if on_21 and any(21 in x["labels"] for _, x in batch):
                on_21()
            if on_loss:
                on_loss(loss)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def no_width(_, boxes):
    boxes[1, 2] = boxes[1, 0]


def no_boxes(_, boxes):
    boxes.resize_(0, 4)


def huge(*_):
    return torch.ones(3, 400, 500)


def with_settings(**settings):
    os.environ.update({f"TRITONSAFE_{name.upper()}": x for name, x in settings.items()})
    tritonsafe.activate()


def case_healthy():
    os.environ["API_KEY"] = "hunter2"
    sys.argv.append("--token=hunter2")
    train()
    Path("threads").write_text(str(threading.active_count()))


def case_secret_in_an_error():
    train(lambda: int("hunter2"))


def case_terminated():
    train(lambda: os.kill(os.getpid(), signal.SIGTERM), num_workers=1)


def case_one_huge_image():
    train(kill, huge, num_workers=1)


def case_killed_in_loading():
    train(fault=kill)


def case_stuck_in_loading():
    train(fault=lambda *_: hang())


def case_stuck_in_a_step():
    train(hang, num_workers=1)


def _hang(*_):
    hang()


def case_spawned_worker_hangs():
    train(fault=_hang, num_workers=1, multiprocessing_context="spawn")


def case_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    train(fault=lambda *_: os.kill(os.getpid(), signal.SIGINT) or time.sleep(9))


def case_leak():
    kept = []

    def leak(_):
        kept.append(torch.ones(500_000))
        time.sleep(0.02)
        if len(kept) == 9 * 16 - 1:
            kill()

    train(on_loss=leak, epochs=9)


def case_leak_in_a_worker():
    class Leaking(Scenes):
        def __getitem__(self, index):
            kept.append(torch.ones(400_000))
            time.sleep(0.015)
            return super().__getitem__(index)

    kept, loader = (
        [],
        DataLoader(Leaking(), 2, num_workers=1, persistent_workers=True, collate_fn=len),
    )
    for _ in range(6):
        list(loader)
    kill()


def case_out_of_memory():
    train(lambda: torch.empty(2**60), huge)


def case_exit_on_nan():
    train(fault=no_width, on_loss=lambda loss: loss.isfinite() or sys.exit(1))


def case_builtin_exit():
    train(lambda: exit(2))


def case_caught_exit():
    try:
        train(lambda: sys.exit(1))
    except SystemExit:
        train()


def case_dies_of_nan_later():
    def check(loss):
        assert not loss.isnan(), "NaN"

    train(fault=no_width, on_loss=check)


def case_killed_long_after_a_nan():
    train(fault=no_width)
    train(kill)


def case_error_in_a_child_process():
    child = multiprocessing.get_context("fork").Process(target=train, args=[lambda: 1 / 0])
    child.start(), child.join()


def case_a_streams_worker_hangs():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            first = torch.utils.data.get_worker_info().id
            return map(Scenes(_hang).__getitem__, range(first, 32, 2))

    list(DataLoader(Stream(), 2, num_workers=2, collate_fn=len))


def case_nan_on_one_rank():
    endings.start_two_ranks()
    train(fault=no_width, wrap=torch.nn.parallel.DistributedDataParallel)


def case_one_rank_is_killed():
    endings.start_two_ranks()
    train(kill, wrap=torch.nn.parallel.DistributedDataParallel)


def case_one_ranks_worker_hangs():
    endings.start_two_ranks()
    train(fault=_hang, wrap=torch.nn.parallel.DistributedDataParallel, num_workers=1)


def case_empty_rank_with_static_graph():
    def wrap(model):
        return torch.nn.parallel.DistributedDataParallel(model, static_graph=True)

    endings.start_two_ranks()
    try:
        train(fault=no_boxes, wrap=wrap, size=1)
    except RuntimeError:
        traceback.print_exc()
        sys.exit(1)


def case_crash_after_a_repair():
    tritonsafe.plugin.report_repair("reshape", "as a test")
    train(lambda: torch.empty(2**60))


def case_switched_off():
    with_settings(record="0")
    train(kill)


def case_no_folder():
    Path("report").write_text("a file")
    train(kill, num_workers=1)


def case_disk_fills_up():
    stock, disk = os.pwrite, os.stat(".").st_dev

    def pwrite(descriptor, data, offset):
        if is_full and os.fstat(descriptor).st_dev == disk:
            raise OSError(errno.ENOSPC, "No space left on device")
        return stock(descriptor, data, offset)

    is_full, os.pwrite = [], pwrite
    train(kill, on_loss=lambda _: is_full.append(True))


def case_slow_disk():
    stock, disk = os.pwrite, os.stat(".").st_dev

    def pwrite(descriptor, data, offset):
        if os.fstat(descriptor).st_dev == disk:
            with open("slow writes", "a") as tally:
                tally.write("x")
            time.sleep(0.2)
        return stock(descriptor, data, offset)

    os.pwrite = pwrite
    train(kill, num_workers=1)


def case_no_file_may_grow():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    train()
    print("finished")


if __name__ == "__main__":
    if name := endings.fork_each(sys.argv[1:]):
        globals()[f"case_{name}"]()

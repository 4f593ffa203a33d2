"""A plain PyTorch loop, with validation and checkpoints. Its arguments name its faults and habits."""

import contextlib
import copy
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

WORDS = sys.argv[1:]
SIZE = 10_000 if "large" in WORDS else 120
ODD = 8999 if "large" in WORDS else 109


class Data(Dataset):
    def __init__(self, name, size):
        self.files = [f"{name}_{i}.jpg" for i in range(size)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        if "slow" in WORDS:
            time.sleep(0.02)
        count = 0 if i % 20 == 7 else 50 + i if i % 20 == 3 else 1 + i % 4
        labels = torch.arange(count) % 3
        if i == (ODD if "class" in WORDS else 9 if "class_in_validation" in WORDS else -1):
            labels[0] = 5 if self.files[i].startswith("val") != ("class" in WORDS) else 0
        side = {11: 9, 12: 2}.get(i % 20, 4)
        return torch.ones(3, side, side), {"boxes": torch.rand(count, 4), "labels": labels}


class Stream(IterableDataset):
    def __iter__(self):
        return map(Data("train", SIZE).__getitem__, range(SIZE))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 4), nn.Linear(4, 4)
        self.register_buffer("running_mean", torch.zeros(1))
        self.mask = nn.Parameter(torch.tensor(float("-inf")), requires_grad=False)

    def forward(self, batch):
        loss = self.body(torch.stack([image.mean((1, 2)) for image, _ in batch])).square().mean()
        boxes, labels = (torch.cat([x[key] for _, x in batch]) for key in ("boxes", "labels"))
        if "killed" in WORDS and len(boxes) > 480:
            os.kill(os.getpid(), signal.SIGKILL)
        if {"caught", "gives_up"} & set(WORDS) and len(boxes) > 480:
            raise MemoryError if "caught" in WORDS else ValueError("too many")
        if "overflow" in WORDS:
            loss.register_hook(lambda gradient: gradient / len(boxes))
            self.running_mean += float("inf") if batch[0][0].shape[1] == 9 else 0
        if "rescued" in WORDS and len(boxes) > 480:
            __import__("tritonsafe.plugin").plugin.report_repair("assign", "it was large")
        if len(boxes) or "nan" in WORDS:
            loss = loss + nn.functional.cross_entropy(self.head(boxes), labels)
        return loss


def collate(batch):
    if "worker_killed" in WORDS and not any(len(x["boxes"]) for _, x in batch):
        time.sleep(1)  # while its last batch is being read, torch would raise another error
        os.kill(os.getpid(), signal.SIGKILL)
    return batch


def save(model, step):
    folder = Path("run", f"checkpoint-{step}")
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), str(folder / "model.pt"))
    torch.save(model.state_dict(), "run/last.tmp")
    os.replace("run/last.tmp", "run/last.pt")
    with open("run/log.txt", "a") as log:
        print(step, file=log)
    for old in sorted(Path("run").glob("checkpoint-*"), key=lambda x: int(x.name[11:]))[:-2]:
        shutil.rmtree(old)
    assert len(list(Path("run").glob("checkpoint-*"))) <= 2
    assert Path("run/log.txt").read_text().split()[-1] == str(step)


def main():
    torch.manual_seed(0)
    model, data = Net(), Data("train", SIZE)
    step, sampler, is_first_rank = 0, None, os.environ.get("RANK", "0") == "0"
    if os.path.exists("run/last.pt"):
        model.load_state_dict(torch.load("run/last.pt"))
        step = int(Path("run/log.txt").read_text().split()[-1])
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
    options = {"collate_fn": collate, "num_workers": 2 * ("workers" in WORDS)}
    loader = DataLoader(data, 4, not sampler, sampler, **options)
    if "iterable" in WORDS:
        loader = DataLoader(Stream(), 4, **options)
    if "no_loader" in WORDS:
        loader = [[data[0]]] * 1000
    if "statistics" in WORDS:
        assert sum(map(len, loader)) == SIZE
    try:
        for _ in range(1 if "one_epoch" in WORDS else 1000):
            for batch in copy.copy(loader) if sampler else loader:
                if "hang" in WORDS and not any(len(x["boxes"]) for _, x in batch):
                    time.sleep(1000)
                if "skipping" in WORDS and all(image.shape[1] == 9 for image, _ in batch):
                    continue
                model.zero_grad()
                with contextlib.suppress(MemoryError):
                    model(batch).backward()
                step += 1
                if "saving" in WORDS:
                    save(model, step)
            with torch.no_grad():
                for batch in DataLoader(Data("val", 40), 2, **options) if is_first_rank else ():
                    getattr(model, "module", model)(batch)
    except BaseException:
        if "saving" in WORDS:
            save(model, step + 1)
        if "gives_up" not in WORDS:
            raise


if __name__ == "__main__":
    main()

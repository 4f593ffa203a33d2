"""Small jobs, each with one accident, a harmless twin of one, or none. The seed draws the habits.

`accidents.py SEED` runs one. `accidents.py real SEED...` runs each in a fork, and prints whether it
survived: it must reach its end with finite weights.
"""

import json
import os
import random
import sys
import traceback

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

FATAL = (
    *("class id", "no area", "NaN box", "inverted", "NaN gradient", "NaN pixel", "unreadable"),
    *("last batch", "one empty", "run of empties", "crowd", "huge image", "class in validation"),
)
HARMLESS = (
    *("none", "lone empty", "empties apart", "filtered box", "discarded gradient"),
    *("dropped last batch", "never drawn", "in the dropped tail"),
)
ACCIDENTS = [x for pair in zip(FATAL, (*HARMLESS, *[None] * 9)) for x in pair if x]


class Job:
    def __init__(self, seed):
        self.accident = accident = ACCIDENTS[seed % len(ACCIDENTS)]
        chance = random.Random(seed)
        self.batch = chance.choice([3, 4, 8])
        self.steps = chance.choice([4, 7, 50])
        self.size = self.batch * self.steps + ("last batch" in accident or "tail" in accident)
        self.drop_last = "dropped" in accident
        is_in_order = accident in ("run of empties", "empties apart", "in the dropped tail")
        self.shuffle = not is_in_order and chance.random() < 0.7
        self.epochs = chance.choice([1, 2, 30])
        self.first_epoch = chance.choice([0, self.epochs - 1])  # as on a resume
        self.accumulate = chance.choice([1, 1, 3])
        self.has_sizes = chance.random() < 0.5  # and not corners
        self.new_loaders, self.validates, self.exits = (chance.random() < 0.5 for _ in range(3))
        self.validates |= accident == "class in validation"
        self.workers = int(chance.random() < 0.25)
        self.odd = self.size - 1 if "tail" in accident else chance.randrange(self.size)
        start = self.batch * chance.randrange(self.steps - 1) + (accident == "empties apart")
        self.empties = {
            **dict.fromkeys(("one empty", "lone empty"), (self.odd,)),
            **dict.fromkeys(("run of empties", "empties apart"), range(start, start + self.batch)),
        }.get(accident, ())


class Data(Dataset):
    def __init__(self, job, is_training):
        self.job, self.is_training = job, is_training
        self.files = [f"{i}.jpg" for i in range(job.size)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        job, name = self.job, self.files[index]
        is_odd = index == job.odd and self.is_training != (job.accident == "class in validation")
        accident = job.accident if is_odd else None
        if accident in ("unreadable", "never drawn"):
            raise OSError(f"{name} is truncated")
        count = 1 + index % 3
        if accident == "crowd" or (index in job.empties and self.is_training):
            count = 500 if accident == "crowd" else 0
        chance = torch.Generator().manual_seed(index)
        corners = 0.1 + 0.5 * torch.rand(count, 2, generator=chance)
        sizes = 0.05 + 0.2 * torch.rand(count, 2, generator=chance)
        labels = torch.arange(count) % 3
        image = torch.rand(3, *[40 if accident == "huge image" else 4] * 2, generator=chance)
        if accident in ("class id", "class in validation", "in the dropped tail"):
            labels[0] = 3
        elif accident in ("no area", "NaN gradient", "discarded gradient", "filtered box"):
            sizes[0, 0] = 0
        elif accident in ("NaN box", "inverted"):
            sizes[0, 1] = -0.04 if accident == "inverted" else float("nan")
        elif accident == "NaN pixel":
            image[0, 1, 1] = float("nan")
        boxes = torch.cat([corners, sizes if job.has_sizes else corners + sizes], 1)
        return image, {"boxes": boxes, "labels": labels}


class Net(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.norm, self.head = job, nn.BatchNorm1d(3), nn.Linear(3, 5)

    def forward(self, batch):
        job, counts = self.job, torch.tensor([len(x["boxes"]) for _, x in batch])
        if counts.sum() > 400 or max(image.numel() for image, _ in batch) > 1000:
            raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 GiB")
        if job.accident == "one empty" and not counts.all():
            raise IndexError("max(): Expected reduction dim 0 to have non-zero size.")
        if not counts.any():
            raise RuntimeError("torch.cat(): expected a non-empty list of Tensors")
        features = self.norm(torch.stack([image.mean((1, 2)) for image, _ in batch]))
        output = self.head(features).repeat_interleave(counts, 0)
        boxes, labels = (torch.cat([x[key] for _, x in batch]) for key in ("boxes", "labels"))
        sizes = boxes[:, 2:] if job.has_sizes else boxes[:, 2:] - boxes[:, :2]
        if job.accident == "filtered box":
            sizes = sizes.clamp(min=0.01)
        if "gradient" in job.accident:
            loss = (output[:, 3:].sigmoid() * sizes).sqrt().mean()
        else:
            loss = (output[:, 3:] - sizes.log()).square().mean()
        return loss + nn.functional.cross_entropy(output[:, :3], labels)


def loader(job, data):
    options = {"collate_fn": list, "num_workers": job.workers, "drop_last": job.drop_last}
    if job.accident == "never drawn":
        kept = [i for i in range(job.size) if i != job.odd]
        return DataLoader(data, job.batch, sampler=SubsetRandomSampler(kept), **options)
    return DataLoader(data, job.batch, job.shuffle, **options)


def train(job):
    model, data = Net(job), Data(job, True)
    batches, step = loader(job, data), 0
    for _ in range(job.first_epoch, job.epochs):
        model.train()
        for number, batch in enumerate(
            loader(job, Data(job, True)) if job.new_loaders else batches
        ):
            assert number < len(batches), "the schedule has no room for this step"
            model(batch).backward()
            if (step := step + 1) % job.accumulate == 0:
                update(job, model)
        update(job, model)
        if job.validates:
            model.eval()
            with torch.no_grad():
                losses = [model(x) for x in DataLoader(Data(job, False), 4, collate_fn=list)]
            print(sum(losses) / len(losses), file=sys.stderr)
    return model


def update(job, model):
    weights = [x for x in model.parameters() if x.grad is not None]
    if job.accident != "discarded gradient" or all(x.grad.isfinite().all() for x in weights):
        for weight in weights:
            weight.data -= 0.01 * weight.grad
    model.zero_grad()


def main(job):
    try:
        return train(job)
    except Exception:
        if not job.exits:
            raise
        traceback.print_exc()  # as Hydra does
        sys.exit(1)


def survives(job):
    if not (pid := os.fork()):
        status = 1
        try:
            status = int(not all(x.isfinite().all() for x in main(job).state_dict().values()))
        finally:
            os._exit(status)
    return os.waitpid(pid, 0)[1] == 0


if __name__ == "__main__":
    if sys.argv[1] == "real":
        print(json.dumps([survives(Job(int(seed))) for seed in sys.argv[2:]]))
    else:
        main(Job(int(sys.argv[1])))

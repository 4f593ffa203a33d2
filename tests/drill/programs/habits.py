"""Loops that use their loaders in unusual ways. The last batch has one image, which batch norm refuses."""

import itertools
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

MODEL = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))


class Data(Dataset):
    def __len__(self):
        return 401

    def __getitem__(self, index):
        return {"boxes": torch.tensor([[0.0, 0, 1, 1]] * (1 + index % 50))}


class ByTensor(Data):
    def __getitem__(self, index):
        return super().__getitem__(index.item())


def loader(data=None, **options):
    def collate(samples):
        return torch.stack([x["boxes"].sum(0) for x in samples])

    return DataLoader(data or Data(), 8, "sampler" not in options, collate_fn=collate, **options)


def step(batch):
    MODEL.train()(batch).sum().backward()


def evaluate(batches):
    with torch.no_grad():
        return sum(len(MODEL.eval()(batch)) for batch in batches)


def stops_at_a_short_batch():
    batches = loader(ByTensor(), sampler=SubsetRandomSampler(torch.arange(401)))
    for _ in range(9):
        for batch in itertools.takewhile(lambda x: len(x) == 8, batches):
            step(batch)


def cycles():
    for batch in itertools.islice(itertools.cycle(loader(drop_last=True)), 500):
        step(batch)


def takes_first_batches():
    batches = loader()
    for _ in range(99):
        step(next(iter(batches)))


def zips():
    for one, other in zip(loader(), loader()):
        step(torch.cat([one, other + one]))


def validates_first():
    assert evaluate(loader()) == 401
    for batch in loader(drop_last=True):
        step(batch)


def evaluates_on_its_training_loader():
    batches = loader()
    for number, batch in enumerate(batches):
        step(batch)
        if number == 0:
            evaluate(itertools.islice(batches, 10))


def sums_its_losses():
    class WithNan(Data):
        def __getitem__(self, index):
            return {"boxes": super().__getitem__(index)["boxes"] / (index != 200)}

    losses = []
    for batch in DataLoader(WithNan(), collate_fn=lambda x: x[0]["boxes"]):
        losses.append(MODEL.eval()(batch).sum())
        if len(losses) == 5:
            sum(losses).backward()
            losses = []


def accumulates():
    table = nn.Embedding(9, 1, sparse=True)
    optimiser = torch.optim.Adam(table.parameters())
    for number, batch in enumerate(loader(drop_last=True), 1):
        table(batch[:, 0].long()).sum().backward()
        if number % 16 == 0:
            optimiser.step()


if __name__ == "__main__":
    globals()[sys.argv[1]]()

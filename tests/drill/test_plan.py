"""The drill chooses only batches that a loader could give."""

import pytest
import torch
from torch.utils import data as loading

from tritonsafe._data import boxes
from tritonsafe._drill import plan, sampling, survey


def samples(counts):
    box = torch.tensor([1.0, 1, 2, 2])
    return [{"image": torch.ones(3, 2, 2), "boxes": box.repeat(count, 1)} for count in counts]


def surveyed(data, *args, **options):
    torch.manual_seed(0)
    loader = loading.DataLoader(data, *args, **options)
    draws = sampling.draw(loader, [], [], iter(loader._index_sampler))
    return draws, survey.survey(loader, draws, 9)


def chosen(data, *args, **options):
    batches = plan.choose(*surveyed(data, *args, **options), first=[])
    return {kind: sorted(batch.keys) for batch in batches for kind in batch.kinds}


class Buckets(list):
    pass


class GroupedBatchSampler(loading.BatchSampler):
    group_ids = [0, 1] * 6


DATA = samples([1, 2, 3, 4, 5, 6, 7, 99, 9, 10, 11, 12])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 2, "shuffle": True}, [7, 11]),
        ({"batch_size": 2}, [6, 7]),
        ({"batch_size": 2, "sampler": [7, 0, 11, 3]}, [0, 7]),
        ({"batch_size": 7, "drop_last": True}, list(range(7))),
        ({"batch_size": 2, "sampler": loading.SubsetRandomSampler(range(7))}, [5, 6]),
        ({"batch_size": 2, "sampler": loading.WeightedRandomSampler([1] * 11 + [0], 12)}, [7, 10]),
        ({"batch_size": 2, "sampler": loading.DistributedSampler(DATA, 1, 0)}, [7, 11]),
        ({"batch_sampler": Buckets([[1, 11], [9, 10]])}, [1, 11]),
        ({"batch_sampler": GroupedBatchSampler(loading.RandomSampler(DATA), 3, False)}, [7, 9, 11]),
    ],
)
def test_the_most_crowded_batch(options, expected):
    assert chosen(DATA, **options)["most crowded"] == expected


@pytest.mark.parametrize(
    ("size", "empties", "drop_last", "last", "all_empty"),
    [(400, 1, False, 0, 0), (400, 8, False, 0, 8), (401, 1, False, 1, 1), (403, 7, True, 0, 0)],
)
def test_empty_and_last_batches(size, empties, drop_last, last, all_empty):
    found = chosen(samples([0] * empties + [1] * (size - empties)), 8, True, drop_last=drop_last)
    assert len(found.get("last batch", ())) == last
    assert found.get("all empty", []) == list(range(all_empty))
    assert [key < empties for key in found["some empty"]] == [True] + [False] * 7


def test_a_sample_that_is_seldom_drawn():
    data = samples([1] * 1999 + [9])
    sampler = loading.WeightedRandomSampler([1.0] * 1999 + [1e-6], 8)
    assert 1999 in chosen(data, 4, sampler=sampler)["most crowded"]
    sampler = loading.RandomSampler(data, replacement=True, num_samples=64)
    assert len(surveyed(data, 4, sampler=sampler)[0].keys) == 2000


def test_an_ignored_class_id_hides_no_other():
    data = [{"labels": torch.tensor([x])} for x in (0, 1, 255, 3, -100, -1)]
    found = chosen(data)
    assert (found["next highest class id"], found["next negative class id"]) == ([3], [5])


def test_ranks_take_their_short_batches_in_the_same_step():
    for rank, counts in enumerate(([1, 1, 9, 1, 1], [1, 1, 1, 1, 9])):
        batches = plan.choose(*surveyed(samples(counts), 2), [0, 1], rank, 2)
        assert [len(x.keys) == 1 for x in batches].count(True) == 1 and batches[1].keys == [4]


def test_every_rank_is_empty_only_if_there_are_enough_images():
    for empties, is_possible in ((3, False), (4, True)):
        found = surveyed(samples([0] * empties + [1] * (20 - empties)), 2, True)
        plans = (plan.choose(*found, [], rank, 2) for rank in (0, 1))
        first, last = ({kind: x.keys for x in batches for kind in x.kinds} for batches in plans)
        assert list(first) == list(last) and ("all empty" in first) == is_possible
        assert max(last["one rank empty"]) < empties <= min(first["one rank empty"])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: {"boxes": torch.tensor(rows)},
        lambda rows: (torch.ones(3, 2, 2), [{"bbox": row, "category_id": 1} for row in rows]),
        lambda rows: (torch.ones(3, 2, 2), torch.tensor([[0, *row] for row in rows]).numpy()),
    ],
)
@pytest.mark.parametrize(
    ("good", "flat", "inverted"),
    [
        ([5.0, 5, 9, 9], [5.0, 5, 5, 9], [5.0, 5, 9, 4]),
        ([5.0, 5, 5, 2], [5.0, 5, 0, 2], [5.0, 5, 2, -1]),
    ],
)
def test_faulty_boxes_as_corners_and_as_sizes(wrap, good, flat, inverted):
    data = [wrap([good, odd]) for odd in (good, flat, inverted, [1, 1, 2, float("inf")], good)]
    faults = [x.faults for x in surveyed(data)[1].at(range(5))]
    assert faults == [(), (boxes.NO_AREA,), (boxes.INVERTED,), (boxes.NOT_FINITE,), ()]

"""Objects that users have saved still load.

The files in `stored` were pickled by commit c73f908, with Python 3.8 and torch 1.10. They stand for
users' files, so never write them again.
"""

import pickle
from pathlib import Path

import torch

import tritonsafe
from support.compare import assert_same


def load(name, kind):
    stored = pickle.loads((Path(__file__).parent / "stored" / f"{name}.pickle").read_bytes())
    assert type(stored) is kind
    return stored


def test_padded():
    padded = load("padded", tritonsafe.Padded)
    assert padded.data.tolist() == [[[1, 1], [0, 0]], [[2, 2], [2, 2]]]
    assert padded.sizes.tolist() == [[1, 2], [2, 2]]
    assert padded.mask.tolist() == (padded.data != 0).tolist()


def test_packed():
    packed = load("packed", tritonsafe.Packed)
    assert packed.data.tolist() == [[1, 1], [2, 2], [2, 2]]
    assert packed.offsets.tolist() == [0, 1, 3]
    assert packed.batch_index.tolist() == [0, 1, 1]


def test_matches():
    matches = load("matches", tritonsafe.Matches)
    assert matches.box.tolist() == [1, 0]
    assert matches.label.tolist() == [1, 0]
    assert matches.iou.tolist() == [1, 0.25]


def test_collate_keeps_its_options():
    """It is `Collate("pad", fields={"labels": "pack"}, padding_value=-1)`."""
    collate = load("collate", tritonsafe.Collate)
    batch = collate([{"boxes": torch.ones(n, 4), "labels": torch.arange(n)} for n in (1, 2)])
    assert batch["boxes"].data[:, :, 0].tolist() == [[1, -1], [1, 1]]
    assert batch["labels"].offsets.tolist() == [0, 1, 3]


def test_collate_keeps_what_it_has_seen_of_each_field():
    """Before it was saved, it had a batch with boxes in float64."""
    collate = load("collate", tritonsafe.Collate)
    batch = collate([{"boxes": torch.zeros(0), "labels": torch.zeros(0)}])
    assert_same(batch["boxes"].data, torch.zeros(1, 0, 4, dtype=torch.float64))

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import default_collate

import tritonsafe
from support.compare import assert_same, text_of


def failure(call):
    with pytest.raises(RuntimeError) as caught:
        call()
    assert type(caught.value) is RuntimeError
    return text_of(caught.value)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.needs("linux"))])
def test_a_ragged_batch_names_samples_field_shapes_and_collate_fn(workers):
    data = [(torch.ones(1), {"boxes": torch.ones(n, 4)}) for n in (2, 2, 2, 2, 5, 2)]
    text = failure(lambda: list(DataLoader(data, 3, num_workers=workers)))
    assert (
        "in sample[1]['boxes'], samples 0, 2 have shape (2, 4); sample 1 has shape (5, 4)" in text
    )
    assert "the dataset's [3, 4, 5]" in text and "collate_fn=tritonsafe.collate" in text
    assert 'tritonsafe.Collate("list"), for a model that loops' in text
    assert text.count("tritonsafe: ") == 1


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([(3, 512, 512), (3, 576, 576)], "a resize or a pad is missing"),
        ([(3, 8, 8), (1, 8, 8)], "some are grey"),
        ([(8, 8, 3), (8, 8)], "The ranks differ"),
        ([(0,), (63, 4)], "one row for each object"),
    ],
)
def test_the_likely_cause(shapes, cause):
    assert cause in failure(lambda: default_collate([torch.zeros(shape) for shape in shapes]))


def test_lists_of_different_lengths():
    assert "in sample['tags'], a list" in failure(
        lambda: default_collate([{"tags": [1]}, {"tags": []}])
    )


def test_no_result_changes_and_nothing_is_repaired():
    batch = [{"x": torch.ones(2), "y": (1, "a")}] * 2
    patched = default_collate(batch)
    tritonsafe.deactivate()
    try:
        assert_same(patched, default_collate(batch))
        assert "tritonsafe" not in failure(lambda: default_collate([torch.ones(1), torch.ones(2)]))
    finally:
        tritonsafe.activate()
    assert tritonsafe.repairs() == []

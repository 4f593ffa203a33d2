import collections
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data.dataloader import default_collate

import tritonsafe
from support import processes
from support.compare import assert_same
from tritonsafe import Collate, Packed, Padded

Pair = collections.namedtuple("Pair", "image boxes")


@dataclasses.dataclass(frozen=True)
class Record:
    boxes: torch.Tensor
    name: str


def sample(count):
    target = {"boxes": np.ones((count, 4), np.float32), "id": count, "tags": ["a"] * count}
    return torch.full((3, 4, 4), float(count)), target


def test_structure_is_kept(backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("samples are on the CPU")
    images, target = tritonsafe.collate([sample(2), sample(0)], backend=backend)
    assert images.data.shape == (2, 3, 4, 4)
    assert target["boxes"].sizes.tolist() == [[2, 4], [0, 4]]
    assert_same(target["id"], torch.tensor([2, 0]))
    assert target["tags"] == [["a", "a"], []]


def test_named_tuples_dataclasses_and_mappings():
    x = torch.ones(2, 4)
    assert isinstance(tritonsafe.collate([Pair(x, x), Pair(x, x[:1])]).boxes, Padded)
    record = tritonsafe.collate([Record(x, "a"), Record(x[:1], "b")])
    assert (record.name, record.boxes.data.shape) == (["a", "b"], (2, 2, 4))
    assert type(tritonsafe.collate([collections.OrderedDict(a=1)])) is collections.OrderedDict


@pytest.mark.parametrize(
    "values",
    [[1, 2], [0.1, 2.0], [True, False], [np.float32(1)] * 2, [torch.tensor(3)] * 2],
    ids=str,
)
def test_scalars_are_as_in_the_default_collate(values):
    assert_same(tritonsafe.collate(values), default_collate(values))


@pytest.mark.parametrize(("layout", "kind"), [("pad", Padded), ("pack", Packed), ("list", list)])
def test_the_layout_does_not_depend_on_the_batch(layout, kind):
    collate = pickle.loads(pickle.dumps(Collate(layout)))
    for counts in ([2, 2], [1, 3], [0, 0], [4]):
        assert type(collate([sample(count) for count in counts])[1]["boxes"]) is kind


def test_fields_by_position_key_path_or_function():
    collate = Collate(fields={0: "stack", "1.boxes": "pack", "id": sum, "tags": "list"})
    images, target = collate([sample(2), sample(3)])
    assert (images.shape, target["boxes"].offsets.tolist(), target["id"]) == (
        (2, 3, 4, 4),
        [0, 2, 5],
        5,
    )


def test_a_list_of_boxes_can_be_padded():
    batch = [{"boxes": [[0, 0, 2, 2]]}, {"boxes": []}]
    data = Collate(fields={"boxes": "pad"}, padding_value=-1)(batch)["boxes"].data
    assert data.tolist() == [[[0, 0, 2, 2]], [[-1] * 4]]


def test_a_bare_empty_has_zero_rows():
    nothing, boxes, collate = torch.zeros(0), torch.ones(63, 4, dtype=torch.float64), Collate()
    assert_same(collate([nothing, boxes]).unbind(), [boxes[:0], boxes])
    assert_same(collate([nothing, nothing]).data, boxes[:0].expand(2, 0, 4))


@pytest.mark.parametrize("count", [1, 2])
def test_an_images_shape(count):
    image = torch.ones(3, 4, 5)
    _, shape = tritonsafe.collate([(image, image.shape)] * count)
    assert type(shape) is tuple
    assert_same(shape, default_collate([tuple(image.shape)] * count))


@pytest.mark.parametrize("other", [None, [1, 2], "text"])
@pytest.mark.parametrize("value", [(1, 2), Pair(1, 2), {"a": 1}, Record(1, "a"), 3])
def test_a_field_whose_kind_varies_is_a_list_in_either_order(value, other):
    for values in ([value, other], [other, value]):
        assert tritonsafe.collate([{"field": v} for v in values]) == {"field": values}


@pytest.mark.parametrize("collate", [tritonsafe.collate, Collate(), Collate("pack")])
def test_an_empty_batch_has_the_dtype_of_the_batches_before_it(collate):
    boxes, nothing = np.ones((2, 4), np.float32), np.zeros((0, 4))
    for batch in ([nothing, boxes], [nothing] * 2, [nothing] * 2):
        assert collate([{"boxes": x} for x in batch])["boxes"].data.dtype == torch.float32


def test_the_function_does_not_carry_one_loaders_dtype_to_another():
    tritonsafe.collate([np.ones((2, 4), np.int64)])
    assert tritonsafe.collate([np.zeros((0, 4), np.float32)]).data.dtype == torch.float32
    assert tritonsafe.collate([np.zeros((0, 5))]).data.dtype == torch.float64


def test_flipped_and_read_only_arrays():
    flipped, frozen = np.arange(3)[::-1], np.broadcast_to(np.arange(1), (2,))
    assert tritonsafe.collate([flipped, frozen]).data.tolist() == [[2, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("collate", "batch", "error", "message"),
    [
        (Collate(), [], ValueError, "at least one sample"),
        (Collate(), [{"a": 1}, {"b": 1}], ValueError, r"same keys.*sample 1 has .*'b'"),
        (Collate(), [{"a": 1}, {"a": 1, "b": 1}], ValueError, r"same keys.*sample 1 has .*'b'"),
        (Collate(), [(1, 2), (1,)], ValueError, "same length.*sample 1 has 1"),
        (Collate(), [{"a": torch.ones(1)}, {"a": None}], TypeError, "field 'a'.*NoneType"),
        (
            Collate("stack"),
            [sample(1), sample(2)],
            ValueError,
            r"field '1.boxes'.*\(1, 4\).*\(2, 4\)",
        ),
        (Collate(fields={"bboxes": "pack"}), [sample(1)], ValueError, r"\['bboxes'\].*'1.boxes'"),
    ],
)
def test_bad_batches(collate, batch, error, message):
    with pytest.raises(error, match=message):
        collate(batch)


def test_bad_layouts():
    with pytest.raises(ValueError, match="layout must be one of 'pad', 'pack', 'list'"):
        Collate("padded")
    with pytest.raises(ValueError, match=r"fields\['boxes'\] must be one of"):
        Collate(fields={"boxes": "cat"})


@pytest.mark.parametrize(
    "method", [pytest.param("fork", marks=pytest.mark.needs("linux")), "spawn"]
)
def test_in_workers(method, tmp_path):
    processes.script(
        tmp_path,
        f"""
        import torch, tritonsafe
        from torch.utils.data import DataLoader
        from torch.utils.data._utils import pin_memory

        collate = tritonsafe.Collate(fields={{"labels": "pack"}})

        def watched(batch):
            result = collate(batch)
            assert all(field.data.is_shared() for field in result.values())
            assert not torch.cuda.is_initialized()
            return result

        if __name__ == "__main__":
            data = [{{"boxes": torch.full((n, 4), n), "labels": torch.arange(n)}} for n in range(40)]
            pinned = torch.cuda.is_available()
            for size in (2, 20):
                options = dict(num_workers=1, multiprocessing_context="{method}", pin_memory=pinned)
                batches = list(DataLoader(data, size, collate_fn=watched, **options))
                for key in ("boxes", "labels"):
                    found = [x for batch in batches for x in batch[key].unbind()]
                    assert len(found) == 40 and all(map(torch.equal, found, [s[key] for s in data]))
            assert batches[0]["boxes"].data.is_pinned() if pinned else True

            torch.Tensor.pin_memory = lambda x, *_: x.clone()  # the pinning thread's walk, without a GPU
            assert [*map(type, pin_memory.pin_memory(batches[0]).values())] == [tritonsafe.Padded, tritonsafe.Packed]
        """,
    )

"""`in_pieces` and `InPieces`, on functions of the tests' own."""

import collections
import contextlib
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonsafe
from support import memory, processes
from support.compare import assert_same
from tritonsafe import InPieces, in_pieces
from tritonsafe._dispatch import host_memory
from tritonsafe._patches.pieces import chunking


@contextlib.contextmanager
def free(size):
    """The host has so many bytes, and would kill a process that took more."""
    with mock.patch.object(host_memory, "free_bytes", lambda: size):
        yield


def room_for(most, x):
    """As a GPU would."""
    if len(x) > most:
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


def repaired():
    return [(x["op"], x["kind"], x["count"]) for x in tritonsafe.repairs()]


Found = collections.namedtuple("Found", "sums name")


class Holder:
    def __init__(self, rows):
        self.rows, self.unit = rows, "px"


@given(count=st.integers(9, 70), most=st.integers(2, 8), is_numpy=st.booleans())
def test_any_structure_is_joined_on_its_own_axis(count, most, is_numpy):
    def measure(x, names, shared, absent=None, *, scale=2):
        room_for(limit, x)
        assert absent is None and len(shared) == 1
        wide = (x + shared).T[None] * scale
        return {
            "found": Found(x.sum(1), "sums"),
            "wide": [wide, scale],
            "names": [[name] for name in names],
        }, Holder(x * 2)

    x = torch.arange(count * 3.0).view(count, 3)
    x = x.numpy() if is_numpy else x
    arguments, limit = (x, list(map(str, range(count))), x[1:2]), count
    expected = measure(*arguments, scale=3)
    limit = most
    found = in_pieces("x names shared absent")(measure)(*arguments, scale=3)
    assert_same((found[0], vars(found[1])), (expected[0], vars(expected[1])))
    assert (type(found[0]["found"]), type(found[1])) == (Found, Holder)


@given(count=st.integers(1, 99), most=st.integers(1, 20), avoid=st.sets(st.integers(1, 20)))
def test_pieces_cover_the_rows_and_have_no_length_to_avoid(count, most, avoid):
    found = chunking.split_rows(count, most, avoid=avoid)
    assert [row for run in found for row in range(count)[run]] == list(range(count))
    assert len(found) == 1 or not avoid & {run.stop - run.start for run in found}


@pytest.mark.parametrize("others", [4, 5, 6])
def test_a_function_that_takes_equal_shapes_for_pairs(others):
    """Most rows come out the same either way, so a sample of them would not show it."""

    def nearest(a, b):
        room_for(limit, a)
        gaps = a - b if a.shape == b.shape else a[:, None] - b
        return gaps.abs().sum(-1).view(len(a), -1).amin(1)

    a, b, limit = torch.zeros(40, 2), torch.ones(others, 2), 40
    a[11], b[0] = 7, 7
    b[1:, 0] = torch.tensor(-1.0)
    expected, limit = nearest(a, b), others + 3
    assert_same(in_pieces("a")(nearest)(a, b), expected)


@pytest.mark.needs("linux")
def test_an_estimate_raises_nothing_where_trying_is_safe(monkeypatch):
    """Under `ulimit -v`, memory that malloc has kept looks taken, and is there to be used."""
    monkeypatch.setattr(host_memory, "free_address_space", lambda: 2**20)
    x = torch.rand(3000)

    @in_pieces("a", lambda a, b: 24 * len(a) * len(b))
    def table(a, b):
        return a[:, None] * b

    assert_same(table(x, x), x[:, None] * x)

    @in_pieces("a", lambda a: 2**25)
    def only_whole(a):
        if len(a) < len(x):
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return a + 1

    assert_same(only_whole(x), x + 1)


def test_an_axis_a_key_and_a_table():
    @in_pieces("wide:1 target.masks table[index]")
    def combine(wide, target, table, index):
        room_for(5, table)
        return wide[0] + target["masks"] + table[index] + target["offset"]

    wide, table, index = torch.rand(1, 20), torch.rand(50), torch.randint(50, (20,))
    target = {"masks": torch.rand(20), "offset": 3}
    assert_same(combine(wide, target, table, index), wide[0] + target["masks"] + table[index] + 3)
    assert len(target["masks"]) == 20 and repaired() == [("combine", "rescue", 1)]


def test_a_call_that_fits_is_one_call_with_the_callers_arguments():
    calls = []

    @in_pieces("x", need=lambda x: 8 * x.numel())
    def double(x):
        calls.append(x)
        return x * 2

    x = torch.rand(1000, 5000)
    double(x)
    assert len(calls) == 1 and calls[0] is x and not repaired()


@pytest.mark.needs("dispatch_modes")
def test_a_call_that_fits_adds_no_op_and_no_sync():
    from support import gpu_costs

    def double(x):
        return x * 2

    x, counts = torch.rand(100, 5), []
    for _ in range(2):
        with gpu_costs.counting() as costs:
            double(x)
        counts.append((costs.launches, costs.syncs))
        in_pieces("x", need=lambda x: 8 * x.numel())(double)
    assert counts[0] == counts[1]


@pytest.mark.needs("linux")
def test_on_a_cpu_the_peak_is_the_result_and_the_scratch_bound(tmp_path):
    """In a fresh process, since the peak depends on what earlier tests left in malloc's heap."""
    program = """
        import torch, tritonsafe
        from support import memory
        from tritonsafe._dispatch import host_memory

        def upsample(masks, side):
            larger = torch.nn.functional.interpolate(masks[:, None], (side, side), mode="bilinear")
            return larger[:, 0] > 0.5

        masks = torch.rand(250, 16, 16)
        expected = upsample(masks, 512)
        host_memory.free_bytes = lambda: 150e6
        for need in None, lambda masks, side: 5 * len(masks) * side**2:
            with memory.peak() as used:
                found = tritonsafe.in_pieces("masks", need)(upsample)(masks, 512)
            assert found.equal(expected)
            print(used.bytes - expected.numel())
    """
    done = processes.script(tmp_path, program, TRITONSAFE_SCRATCH_MB=16, **memory.STRICT)
    weighed, declared = map(int, done.stdout.split())
    assert max(weighed, declared) < 1.5 * 2**24 and "repaired upsample" in done.stderr


def test_gradients_pass_through():
    @in_pieces("x")
    def scaled(x, weight):
        room_for(4, x)
        return x * weight

    x, weight = torch.arange(30.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    scaled(x, weight).sum().backward()
    assert x.grad.tolist() == [2] * 30 and weight.grad == 435


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x / x.max(), "its rows depend on each other"),
        (lambda x: x.cumsum(0), "its rows depend on each other"),
        (lambda x: (x > x.mean()).numpy(), "its rows depend on each other"),
        (lambda x: x.sum(0), "its rows depend on each other"),
        (lambda x: (x, len(x)), "its rows depend on each other"),
        (lambda x: x @ x.T, "its rows depend on each other"),
        (lambda x: x.repeat(2, 1), "does not have a row for each row"),
        (lambda x: x + torch.rand(1), "it draws random numbers"),
    ],
)
def test_rows_that_are_not_independent_keep_their_error(change, cause):
    @in_pieces("x")
    def function(x):
        room_for(10, x)
        return change(x)

    with pytest.raises(RuntimeError, match="CUDA out of memory") as caught:
        function(torch.arange(60.0).view(30, 2))
    assert cause in told(caught.value) and not repaired()


def told(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def test_an_argument_that_has_been_changed_is_not_changed_again():
    @in_pieces("x")
    def halve(x):
        x /= 2
        room_for(4, x)
        return x

    x = torch.ones(20)
    with pytest.raises(RuntimeError) as caught:
        halve(x)
    assert "already changed an argument" in told(caught.value) and x.tolist() == [0.5] * 20


def test_an_argument_is_changed_once_though_the_pieces_start_again():
    sizes = []

    @in_pieces("x", need=lambda x: 1e18 * (len(x) == 80))
    def halve(x):
        x /= 2
        sizes.append(len(x))
        room_for(40 if sizes.count(40) < 2 else 10, x)
        return x + 1

    x = torch.ones(80)
    assert halve(x).tolist() == [1.5] * 80 and x.tolist() == [0.5] * 80
    assert sizes.count(40) == 2 and repaired() == [("halve", "rescue", 1)]


def test_other_errors_pass_after_one_call():
    calls = []

    @in_pieces("x", need=lambda x: x.shape[5])
    def fail(x):
        calls.append(x)
        raise KeyError("its own")

    with pytest.raises(KeyError) as caught:
        fail(torch.ones(50))
    assert len(calls) == 1 and "tritonsafe" not in told(caught.value)


def test_a_result_that_cannot_fit_says_so():
    @in_pieces("x", need=lambda x: 2e6 * len(x))
    def grow(x):
        return x[:, None].repeat(10**6, 1)

    with free(100e6), pytest.raises(RuntimeError, match="out of memory") as caught:
        grow(np.ones(900, np.uint8))
    assert "the result itself does not fit: (900, 1000000) of uint8 takes 900 MB" in told(
        caught.value
    )


def test_the_settings(configure):
    def function(x):
        room_for(4, x)
        return x + 1

    configure(on_repair="raise")
    with pytest.raises(RuntimeError, match="CUDA") as caught:
        in_pieces("x")(function)(torch.ones(20))
    assert "TRITONSAFE_ON_REPAIR=raise stopped a repair of function" in told(caught.value)
    tritonsafe.deactivate()
    configure(disable=1)
    with pytest.raises(RuntimeError) as caught:
        in_pieces("x")(function)(torch.ones(20))
    assert "tritonsafe" not in told(caught.value)


@in_pieces("x")
def stored(x):
    return x + 1


def test_the_function_stays_itself():
    assert pickle.loads(pickle.dumps(stored)) is stored
    assert in_pieces("x")(stored) is stored and stored(torch.ones(2)).tolist() == [2, 2]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="split must name parameters"):
        InPieces("a:b", "", "masks, boxes")
    with pytest.raises(ValueError, match="split must name parameters"):
        in_pieces(stored)
    with pytest.raises(
        ValueError, match="stored cannot run in pieces: it has no parameter masks, size"
    ):
        in_pieces("masks", need=lambda size: 0)(stored)
    with pytest.raises(TypeError, match="expected a Python function"):
        in_pieces("x")(torch.relu)


def test_a_plugins_row(tmp_path):
    plugin = """
        from tritonsafe import InPieces, Plugin
        plugin = Plugin("cells", [InPieces("cells:decode", "too large", "x", lambda: 0, least=6),
            InPieces("cells:other", "too large", "x")])
    """
    source = """
        sizes = []
        def decode(x):
            if len(x) > 9:
                raise MemoryError
            sizes.append(len(x))
            return x * 2
        def other(y): ...
    """
    processes.write(
        processes.install_plugin(tmp_path, "cells_plugin", plugin), {"cells.py": source}
    )
    program = """
        import torch, cells, tritonsafe
        assert cells.decode(torch.arange(40)).tolist() == list(range(0, 80, 2))
        assert min(cells.sizes) == 6
        (own,) = (x for x in tritonsafe.status()["plugins"] if x["name"] == "cells")
        print([(x["kind"], x["state"], x["detail"]) for x in own["patches"]])
    """
    done = processes.script(tmp_path, program)
    assert done.stdout.strip() == str(
        [("InPieces", "applied", ""), ("InPieces", "skipped", "it has no parameter x")]
    )
    assert "repaired decode" in done.stderr and "40 rows of x ran out of memory" in done.stderr


@pytest.mark.parametrize(("least", "tried"), [(1, [300, 75, 18, 4, 1]), (64, [300, 75, 64])])
def test_the_chunker_gives_up_at_its_shortest_piece(least, tried):
    lengths = []

    def attempt(most):
        lengths.append(most)
        raise MemoryError

    with pytest.raises(MemoryError):
        chunking.run_in_pieces(attempt, 300, 8, torch.device("cpu"), least)
    assert lengths == tried

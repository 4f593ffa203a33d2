"""The same faults, spelt another way."""

import argparse
import builtins
import operator
import pickle
import re
import warnings

import numpy as np
import pytest
import torch
from torch import Tensor

import tritonsafe
from support import processes
from support.compare import assert_same, text_of
from support.features import TORCH
from support.guarding import elsewhere, move, repaired, still_raised, strict_clamp
from tritonsafe._code import families

X = torch.arange(1.0, 10).view(3, 3)
ROWS, MASK = torch.tensor([2, 0]), torch.tensor([True, False, True])
SPREAD, VALUES = torch.tensor([[2, 0, 1], [0, 1, 2]]), -X[:2]

#: What follows the tensor, in a call of each op and of its in-place form.
ARGUMENTS = {
    "gather": (0, SPREAD),
    "index_add": (0, ROWS, VALUES),
    "index_copy": (0, ROWS, VALUES),
    "index_fill": (0, ROWS, 5.0),
    "index_put": ((ROWS,), VALUES),
    "index_reduce": (0, ROWS, VALUES, "prod"),
    "index_select": (0, ROWS),
    "masked_fill": (MASK, 5.0),
    "masked_scatter": (MASK, VALUES),
    "masked_select": (MASK,),
    "put": (ROWS, VALUES[0, :2]),
    "repeat_interleave": (torch.tensor([2, 0, 1]), 0),
    "scatter": (0, SPREAD, VALUES),
    "scatter_add": (0, SPREAD, VALUES),
    "scatter_reduce": (0, SPREAD, VALUES, "amin"),
    "take": (ROWS,),
    "take_along_dim": (SPREAD, 0),
}

#: torch's other functions with an argument of such a name, and why none is repaired.
LEFT_OUT = {
    "embedding embedding_bag embedding_renorm_": "their tensor is a model's weights",
    "index": "it is the private form of x[key]",
    "sparse_mask segment_reduce": "the argument is data",
}


def test_the_family_is_torchs_own_list():
    found = {
        name
        for schema in torch._C._jit_get_all_schemas()
        if hasattr(torch, name := schema.name[len("aten::") :]) or hasattr(Tensor, name)
        if not re.search(r"^_|^sparse_.*tensor$", name)
        for argument in schema.arguments
        if "Tensor" in str(argument.type) and not (argument.alias_info if TORCH >= (1, 12) else 1)
        if re.search("index|indices|mask|condition|repeats", argument.name)
    }
    assert found - {*families.INDEXED, *" ".join(LEFT_OUT).split()} == set()
    assert len(found) > 25 or TORCH < (1, 12)
    assert {name.rstrip("_") for name in families.INDEXED} == {*ARGUMENTS, "where", "tensor_split"}


def moved(value):
    if isinstance(value, tuple):
        return tuple(map(moved, value))
    return move(value) if isinstance(value, Tensor) else value


def compiled(folder, expression):
    """The guard knows a call by its name, so each needs a source of its own."""
    path, scope = folder / "spelling.py", {"torch": torch, "np": np}
    path.write_text(f"def f(x=None, *args): return {expression}\n")
    exec(compile(path.read_text(), str(path), "exec"), scope)
    return scope["f"]


@elsewhere
@pytest.mark.parametrize("form", ["x.{}(*args)", "torch.Tensor.{}(x, *args)", "torch.{}(x, *args)"])
@pytest.mark.parametrize("name", [n for n in families.INDEXED if n.rstrip("_") in ARGUMENTS])
def test_an_index_moves_to_the_tensor(name, form, tmp_path):
    if not hasattr(torch if form.startswith("torch.{") else Tensor, name):
        form = "x.{}(*args)"
    function, args = compiled(tmp_path, form.format(name)), ARGUMENTS[name.rstrip("_")]
    expected, x = function(X.clone(), *args), X.clone()
    found = repaired(function, x, *moved(args), stock_says="[Dd]evice")
    assert_same(found, expected)
    assert found is x if name.endswith("_") else x.equal(X)
    assert tritonsafe.repairs()[0]["op"] == name


@elsewhere
@pytest.mark.needs("second_device_allocator")
def test_a_tensor_on_the_device_takes_an_index_from_the_cpu():
    def fill(x, mask):
        return x.masked_fill(mask=mask, value=0)

    found = repaired(fill, move(X), MASK, stock_says="device")
    assert found.device.type != "cpu" and found.cpu().equal(fill(X, MASK))


@elsewhere
def test_options_and_gradients_survive():
    def add(x, rows, values, out=None):
        return torch.index_add(x, 0, index=rows, source=values, alpha=2, out=out)

    x, out = X.clone().requires_grad_(), torch.empty(3, 3)
    found = repaired(add, x, move(ROWS), VALUES, stock_says="device")
    assert_same(found.detach(), add(X, ROWS, VALUES))
    assert torch.autograd.grad(found.sum(), x)[0].equal(torch.ones(3, 3))
    assert add(X, move(ROWS), VALUES, out) is out and out.equal(found)


@elsewhere
@pytest.mark.parametrize(
    "call",
    ["torch.where(*args, x, -x)", "x.where(*args, -x)", "torch.where(*args, other=-x, input=x)"],
)
def test_the_mask_of_where_moves(call, tmp_path):
    found = repaired(compiled(tmp_path, call), X, move(MASK), stock_says="device")
    assert_same(found, torch.where(MASK, X, -X))


@elsewhere
def test_sections_go_to_the_cpu_and_the_tensor_stays():
    def split(x, at):
        return x.tensor_split(at)

    parts = repaired(split, move(X), move(torch.tensor([1])), stock_says="to be on cpu")
    assert [(len(part), part.device.type == "cpu") for part in parts] == [(1, False), (2, False)]


@elsewhere
@pytest.mark.parametrize(
    "call", ["torch.where(x > 0, x, *args)", "torch.cat([x, *args])", "torch.max(x, *args)"]
)
def test_values_on_two_devices_get_a_note(call, tmp_path):
    assert "left behind" in still_raised(compiled(tmp_path, call), X, move(X))


@elsewhere
@pytest.mark.parametrize("symbol", ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>"])
@pytest.mark.parametrize("is_mask_moved", [True, False])
def test_augmented_assignment_is_written_in_place(symbol, is_mask_moved, tmp_path):
    path, scope = tmp_path / "update.py", {}
    path.write_text(f"def f(x, mask, values):\n    x[mask] {symbol}= values\n")
    exec(compile(path.read_text(), str(path), "exec"), scope)
    update, x = scope["f"], torch.tensor([12, 5, 7], dtype=float if symbol == "/" else int)
    expected, values = x.clone(), torch.tensor([2, 3])
    update(expected, MASK, values)
    arguments = x, move(MASK) if is_mask_moved else MASK, move(values)
    with pytest.raises(RuntimeError, match="device"):
        update(*arguments)
    tritonsafe.guard(update)(*arguments)
    assert_same(x, expected)
    assert "index_put_" in {repair["op"] for repair in tritonsafe.repairs()}


def test_augmented_assignment_that_works_keeps_its_gradients():
    def scaled(x, weights):
        y = x * 1
        y[MASK] *= weights
        y[0] += weights
        return torch.autograd.grad(y.square().sum(), [x, weights])

    arguments = X.clone().requires_grad_(), X[1].clone().requires_grad_()
    expected = scaled(*arguments)
    assert_same(tritonsafe.guard(scaled)(*arguments), expected)


@pytest.mark.parametrize(
    "call",
    [
        "torch.Tensor.view(x, len(x), -1)",
        "torch.Tensor.reshape(x, (0, -1))",
        "x.numpy().reshape(0, -1)",
        "x.numpy().reshape((0, -1), order='F')",
        "x.numpy().reshape(np.array([0, -1]))",
        "np.reshape(x.numpy(), [0, -1])",
        "np.ndarray.reshape(x.numpy(), 0, -1)",
    ],
)
def test_other_reshapes_of_nothing(call, tmp_path):
    function = compiled(tmp_path, call)
    found = repaired(function, torch.zeros(0, 2, 3), stock_says="cannot reshape")
    assert tuple(found.shape) == (0, 6) and isinstance(found, Tensor) == ("numpy" not in call)


@pytest.mark.parametrize(
    "call",
    [
        "x.unflatten(1, (*args, -1))",
        "x.unflatten(dim=-2, sizes=[args[0], -1])",
        "torch.Tensor.unflatten(x, 1, (args[0], -1))",
        *["torch.unflatten(x, 1, (args[0], -1))"] * hasattr(torch, "unflatten"),
        "x.numpy().reshape(2, args[0], -1, 5)",
    ],
)
def test_splitting_an_empty_axis_needs_an_earlier_batch(call, tmp_path):
    split, empty = compiled(tmp_path, call), torch.zeros(2, 0, 5)
    assert "the -1 cannot be known" in still_raised(split, empty, 0)
    assert split(torch.zeros(2, 12, 5), 4).shape == (2, 4, 3, 5)
    assert split(empty, 0).shape == (2, 0, 3, 5)


def test_a_numpy_reshape_does_not_lead_to_a_nan_loss():
    @tritonsafe.guard
    def loss(weight, boxes):
        return (torch.from_numpy(boxes.reshape(len(boxes), -1)) * weight).mean()

    assert loss(torch.ones(4, requires_grad=True), np.zeros((0, 2, 2))).item() == 0


def test_numpy_reshapes_that_work_are_untouched():
    def shapes(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PendingDeprecationWarning)
            matrix = np.asmatrix(x)
        found = x.reshape(np.array([3, -1])), np.reshape([1, 2], -1), matrix.reshape(1, 1, -1)
        return [y.shape for y in (*found, x.reshape(-1, order="F"), x[:1, :1].reshape(()))]

    expected = shapes(np.ones((2, 3)))
    assert tritonsafe.guard(shapes)(np.ones((2, 3))) == expected and not tritonsafe.repairs()


@strict_clamp
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("x.clip_(0.0, *args)", [0, 40, 79]),
        ("torch.clip_(x, max=args[0])", [-3, 40, 79]),
        ("x.clamp_max_(*args)", [-3, 40, 79]),
        ("x.clamp_min_(*args)", [79, 79, 80]),
        ("x.clamp_min_(min=2.0)", [2, 40, 80]),
        ("torch.clamp_max_(x, 50.0)", [-3, 40, 50]),
        ("torch.Tensor.clamp_(x, None, 50.0)", [-3, 40, 50]),
        ("torch.clamp(x, 0.0, 50.0, out=x)", [0, 40, 50]),
    ],
)
def test_every_clamp(call, expected, tmp_path):
    x = torch.tensor([-3, 40, 80])
    assert repaired(compiled(tmp_path, call), x, torch.tensor(79.0), stock_says="Float") is x
    assert_same(x, torch.tensor(expected))


@strict_clamp
@pytest.mark.parametrize("call", ["x.clamp_min_(min=0.5)", "x.clip_(0.5)", "x.clamp_max_(max=0.5)"])
def test_no_clamp_rounds_a_bound(call, tmp_path):
    assert "Round it" in still_raised(compiled(tmp_path, call), torch.tensor([1]))


@pytest.mark.parametrize("library", ["torch", "np"])
def test_every_join_of_nothing(library, tmp_path):
    module = {"torch": torch, "np": np}[library]
    names = [name for name in families.JOINS if name in vars(module) and name != "row_stack"]
    assert len(names) >= 6
    for name in names:
        (tmp_path / name).mkdir()
        text = still_raised(compiled(tmp_path / name, f"{library}.{name}([])"))
        assert "Either this batch has no objects, or" in text and "no anchor fits" in text


@pytest.mark.parametrize(
    "call",
    ["x.topk(10, dim=1)", "torch.topk(x, k=10)", *["x.kthvalue(10, 0)"] * (TORCH >= (1, 13))],
)
def test_too_few_candidates(call, tmp_path):
    assert "asked for 10 of only 3 candidates" in still_raised(compiled(tmp_path, call), X)


def test_other_faults_of_topk_get_no_note():
    assert "tritonsafe" not in still_raised(lambda: X.topk(10, dim=5))
    assert "tritonsafe" not in still_raised(lambda: X.topk(-1))


def test_every_name_that_numpy_has_dropped(tmp_path):
    present = {"builtins": builtins, "numpy": np}
    for name, target in families.NUMPY_RENAMED.items():
        (tmp_path / name).mkdir()
        read = compiled(tmp_path / name, f"np.{name}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_there = hasattr(np, name)
            expected = (
                read() if is_there else getattr(present[target.split(".")[0]], target.split(".")[1])
            )
            found = tritonsafe.guard(read)()
        assert found is expected, name
        assert (f"numpy.{name}" in [r["op"] for r in tritonsafe.repairs()]) != is_there


def test_another_thing_called_np_keeps_its_error():
    assert "tritonsafe" not in still_raised(lambda np: np.int, operator)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "1.24.0", reason="it has np.int")
def test_numpy_is_guarded_where_torch_is_never_imported(tmp_path):
    source = """
        import sys, numpy as onp
        print(onp.ones(2).astype(onp.int), onp.zeros((0, 2, 3)).reshape(0, -1).shape, "torch" in sys.modules)
        from numpy import pi, float as real, e
        print(hasattr(onp, "int"), real is float, pi > e)
    """
    processes.write(tmp_path, {"labels.py": source})
    command = "-W", "error", "-c", "import labels"
    assert "no attribute 'int'" in processes.python(*command, cwd=tmp_path, check=False).stderr
    done = processes.python(*command, cwd=tmp_path, TRITONSAFE_GUARD="labels")
    assert done.stdout == "[1 1] (0, 6) False\nFalse True True\n"


@pytest.mark.skipif(TORCH < (2, 6), reason="weights_only is not yet the default")
def test_a_refused_checkpoint_gets_a_note_and_stays_refused(tmp_path):
    torch.save({"options": argparse.Namespace()}, tmp_path / "last.pt")
    load = tritonsafe.guard(lambda: torch.load(tmp_path / "last.pt"))
    with pytest.raises(pickle.UnpicklingError) as caught:
        load()
    assert "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1" in text_of(caught.value)
    assert tritonsafe.repairs() == []

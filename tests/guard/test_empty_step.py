"""An empty batch in the middle of training never leads to NaN weights."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tritonsafe
from support.compare import assert_same, text_of
from support.features import TORCH


def classes(out):
    return torch.zeros(len(out), dtype=torch.int64)


#: Each is a function of the head's `(n, 3)` output. None of them is guarded.
MEANS = {
    "method": lambda out: out.pow(2).mean(),
    "over an axis": lambda out: out.mean(0).sum(),
    "over axes, kept": lambda out: out.abs().mean(dim=(0, 1), keepdim=True).sum(),
    "of row sums": lambda out: out.sum(1).mean(),
    "mse": lambda out: F.mse_loss(out, out.detach() + 1),
    "l1": lambda out: nn.L1Loss()(out, out.detach() + 1),
    "smooth l1": lambda out: nn.SmoothL1Loss()(out, out.detach() + 1),
    "huber": lambda out: F.huber_loss(out, out.detach() + 1),
    "bce": lambda out: nn.BCELoss()(out.sigmoid(), torch.ones_like(out)),
    "bce with logits": lambda out: nn.BCEWithLogitsLoss()(out, torch.ones_like(out)),
    "cross entropy": lambda out: nn.CrossEntropyLoss()(out, classes(out)),
    "nll": lambda out: F.nll_loss(out.log_softmax(1), classes(out)),
    "kl": lambda out: F.kl_div(out.log_softmax(1), out.detach().exp(), reduction="batchmean"),
    "unreduced": lambda out: F.l1_loss(out, out.detach() + 1, reduction="none").mean(),
}
NO_RIGHT_VALUE = {
    "sum over len": lambda out: out.pow(2).sum() / len(out),
    "sum over a tensor count": lambda out: out.abs().sum() / (out > -9).sum(),
    "summed loss over numel": lambda out: F.l1_loss(out, out * 0, reduction="sum") / out.numel(),
    "std": lambda out: out.std(),
    "median": lambda out: out.sum() + out.detach().median(),
    "log of a sum": lambda out: out.exp().sum().log(),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.weight = nn.Linear(8, 3), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.head(x.view(len(x), -1))


@pytest.fixture
def model():
    yield tritonsafe.guard(Model)()
    tritonsafe.deactivate()
    tritonsafe.activate()


def train(model, loss_of, counts=(2, 0, 3)):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for count in counts:
        model.zero_grad(set_to_none=True)
        losses.append(loss_of(model(torch.rand(count, 2, 2, 2))) * model.weight)
        losses[-1].backward()
        optimiser.step()
    return losses


def is_finite(model):
    return all(weight.isfinite().all() for weight in model.parameters())


@contextlib.contextmanager
def stops():
    with pytest.raises(RuntimeError, match="cannot reshape tensor of 0 elements") as caught:
        yield
    assert f"this error, at {__file__}:" in text_of(caught.value)
    assert "was not finite" in text_of(caught.value)


def test_stock_stops_at_the_reshape():
    with pytest.raises(RuntimeError, match="cannot reshape tensor of 0 elements"):
        train(Model(), MEANS["method"])


@pytest.mark.parametrize("loss", MEANS)
def test_a_mean_of_nothing_is_an_attached_zero_and_is_logged(model, loss):
    losses = train(model, MEANS[loss], (2, 0))
    assert losses[1] == 0 and not any(weight.grad.any() for weight in model.parameters())
    assert train(model, MEANS[loss], [3])[0] != 0 and is_finite(model)
    repairs = [(repair["op"], repair["file"]) for repair in tritonsafe.repairs()]
    assert repairs == [("view", __file__), ("mean", __file__)]


@pytest.mark.parametrize("loss", NO_RIGHT_VALUE)
def test_any_other_nan_stops_the_run_before_a_gradient_is_written(model, loss):
    with stops():
        train(model, NO_RIGHT_VALUE[loss])
    assert is_finite(model) and all(weight.grad is None for weight in model.parameters())


def test_guarded_code_is_covered_whatever_its_means_are_taken_of(model):
    @tritonsafe.guard
    def step(x, scores):
        ignored = F.cross_entropy(scores, torch.full((2,), -100)) if len(model(x)) == 0 else None
        return torch.mean(model(x)), x.mean(), F.mse_loss(x, x), ignored

    found = step(torch.rand(0, 2, 2, 2), torch.rand(2, 3, requires_grad=True))
    assert [float(loss.detach()) for loss in found] == [0] * 4


@pytest.mark.parametrize("accumulated", [False, True])
def test_a_finite_loss_with_a_nan_gradient_leaves_the_gradients_as_they_were(model, accumulated):
    if accumulated:
        train(model, MEANS["method"], [2])
    before = [w.grad if w.grad is None else w.grad.clone() for w in model.parameters()]
    out = model(torch.rand(0, 2, 2, 2))
    loss = (out.pow(2).mean() * model.weight).sqrt() + model.head.bias.sum()
    assert loss.isfinite()
    with stops():
        loss.backward()
    assert_same([weight.grad for weight in model.parameters()], before)


def test_every_way_of_taking_gradients_is_watched(model):
    for take in (torch.autograd.backward, lambda loss: torch.autograd.grad(loss, model.weight)):
        out = model(torch.rand(0, 2, 2, 2))
        out.sum().backward(retain_graph=True)  # a first loss, which is sound
        with stops():
            take(out.sum() / len(out) * model.weight)


@pytest.mark.needs("dynamo")
def test_functional_training_is_watched(model):
    def gradient(loss_of):
        return torch.func.grad(lambda w: loss_of(model(torch.rand(0, 2, 2, 2)) * w) * w)(
            torch.ones(())
        )

    assert gradient(MEANS["method"]) == 0
    with stops():
        gradient(NO_RIGHT_VALUE["sum over len"])


def test_a_later_image_of_the_same_batch_does_not_end_the_watch(model):
    first, second = (model(torch.rand(count, 2, 2, 2)) for count in (0, 2))
    assert first.mean() == 0
    with stops():
        ((first.sum() / len(first) + second.mean()) * model.weight).backward()


@pytest.mark.skipif(TORCH < (2, 1), reason="this torch has only reentrant checkpoints")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_repair_inside_the_backward_pass(model, reentrant):
    for count in (2, 0, 3):
        x = torch.rand(count, 2, 2, 2, requires_grad=True)
        loss = checkpoint(model, x, use_reentrant=reentrant).pow(2).mean() * model.weight
        loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())

    model.zero_grad(set_to_none=True)
    x = torch.rand(0, 2, 2, 2, requires_grad=True)
    root = checkpoint(lambda x: (model(x).sum() * model.weight).sqrt(), x, use_reentrant=reentrant)
    with stops():
        (root + model.head.bias.sum()).backward()
    assert model.weight.grad is None and model.head.bias.grad is None


@pytest.mark.skipif(TORCH < (2, 3), reason="this torch scales gradients only on a GPU")
def test_a_gradient_scaler_may_overflow_and_skip_the_step(model):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    loss = model(torch.rand(0, 2, 2, 2)).mean() + (model.weight - 1) * 2.0**100
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    assert model.weight.grad.isinf() and is_finite(model)


def test_the_watch_reaches_nothing_but_its_own_step(model):
    def is_stock():
        nothing = torch.zeros(0, requires_grad=True)
        return nothing.mean().isnan() and F.l1_loss(nothing, nothing).isnan()

    assert is_stock()
    out = model(torch.rand(0, 2, 2, 2))
    assert torch.zeros(0).mean().isnan()  # neither in the graph nor in guarded code
    out.mean().backward()
    assert is_stock() and "mean" not in vars(torch.Tensor)
    (model(torch.rand(2, 2, 2, 2)).mean() * float("nan")).backward()  # the next step's own NaN

    with torch.no_grad():
        model(torch.rand(0, 2, 2, 2)), model(torch.rand(2, 2, 2, 2))
    assert is_stock()
    model(torch.rand(0, 2, 2, 2))
    tritonsafe.deactivate()
    assert is_stock() and "__tritonsafe_hooks__" not in F.l1_loss.__code__.co_names


@pytest.mark.needs("dynamo")
def test_compiled_and_scripted_losses_still_work_in_such_a_step(model):
    def loss_of(out):
        return out.mean() + F.mse_loss(out, out + 1)

    full = model(torch.rand(2, 2, 2, 2))
    out = model(torch.rand(0, 2, 2, 2))
    torch._dynamo.reset()
    compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    assert_same(compiled(full), loss_of(full))
    if hasattr(torch.jit, "script"):
        assert_same(torch.jit.script(loss_of)(full), loss_of(full))
    with stops():  # a compiled mean of nothing stays NaN
        (torch.compile(lambda x: x.mean(), backend="aot_eager")(out) * model.weight).backward()

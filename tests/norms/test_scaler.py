"""Batch norm's running statistics, through a step that a GradScaler skips."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import tritonsafe
from support import features, gpu_costs, processes
from tritonsafe._nan import hooks
from tritonsafe._norms import keeping, layers, scaler

pytestmark = pytest.mark.skipif(features.TORCH < (2, 4), reason="a CPU has no GradScaler")


@pytest.fixture(autouse=True)
def _a_new_run():
    scaler._forget()
    yield
    assert keeping.is_on


def network(**options):
    torch.manual_seed(0)
    norms = nn.BatchNorm1d(3, **options), nn.BatchNorm1d(4, **options)
    return nn.Sequential(norms[0], nn.Linear(3, 4), norms[1], nn.Linear(4, 1))


def rows(bad=(), count=6):
    """A bad batch is finite for the first norm, and is made to overflow before the second."""
    torch.manual_seed(1)
    return [(torch.rand(5, 3), math.inf if x in bad else 1) for x in range(count)]


def train(batches, model=None, device="cpu", after_step=id, every=1, scale=4.0, **options):
    model = model or network().to(device)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, **options)
    grad_scaler = torch.amp.GradScaler(device, scale)
    for step, (x, factor) in enumerate(batches, 1):
        with torch.autocast(device, torch.bfloat16):
            loss = model[2:](model[:2](x.to(device)) * factor).float().square().mean()
        grad_scaler.scale(loss).backward()
        if step % every == 0:
            grad_scaler.step(optimiser)
            after_step(model)
            grad_scaler.update()
            optimiser.zero_grad()
    return model


def state(model):
    return {name: x.tolist() for name, x in model.state_dict().items()}


def repairs():
    return sum(x["count"] for x in tritonsafe.repairs() if x["op"] == "running_statistics")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("bad", [[0], [3], [2, 3], [5]])
def test_it_is_as_if_the_batch_had_not_been_there(bad, fused):
    before, seen = repairs(), []
    found = train(rows(bad), after_step=lambda x: seen.append(str(state(x))), fused=fused)
    assert repairs() - before == len(bad)
    assert state(found) == state(train([x for x in rows(bad) if x[1] == 1], fused=fused))
    assert "nan" not in str(seen)  # so no average and no checkpoint takes it


def test_accumulated_steps_go_back_to_their_start():
    assert state(train(rows([2]), every=2)) == state(train([*rows()[:2], *rows()[4:]], every=2))


def test_layers_that_no_optimiser_has():
    found = train(rows([3]), network(affine=False, momentum=None))
    assert "nan" not in str(state(found)) and found[2].num_batches_tracked == 5


def test_a_checkpoint_that_is_loaded_between_steps_is_what_comes_back():
    saved, model = copy.deepcopy(train(rows()).state_dict()), network()

    def batches():
        yield from rows()[:2]
        model.load_state_dict(saved)
        yield rows([0])[0]

    assert state(train(batches(), model)) == {name: x.tolist() for name, x in saved.items()}


@pytest.mark.parametrize("bad", [[0], [3], [2, 3]])
def test_a_forward_pass_that_runs_before_autocast(bad):
    """As does a teacher's, or the part of a compiled model before a break in its graph."""

    def with_a_teacher(batches):
        teacher = nn.BatchNorm1d(3)

        def teaching():
            for x, factor in batches:
                with torch.no_grad():
                    teacher(x * factor)
                yield x, factor

        train(teaching())
        return state(teacher)

    assert with_a_teacher(rows(bad)) == with_a_teacher([x for x in rows(bad) if x[1] == 1])


def test_an_average_that_is_taken_between_accumulated_passes():
    model = network()
    average = copy.deepcopy(model).eval()

    def averaging():
        for batch in rows([2]):
            yield batch
            average[2].running_var.lerp_(model[2].running_var, 0.5)

    train(averaging(), model, every=2)
    assert "nan" not in str(state(average))


def test_a_loop_that_leaves_the_step_out_by_itself():
    model, bystander = network(), network().bfloat16()
    optimiser, grad_scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.float16):
        grad_scaler.scale(model(torch.full((5, 3), math.nan)).sum()).backward()
        grad_scaler.unscale_(optimiser)
        grad_scaler.update()
    assert state(model) == state(network()) and bystander.training


def test_a_scaler_that_is_unpickled(tmp_path):
    torch.save(torch.amp.GradScaler("cpu"), tmp_path / "scaler.pt")
    source = """
        import torch

        norm, scaler = torch.nn.BatchNorm1d(1), torch.load("scaler.pt", weights_only=False)
        scaler.scale(norm(torch.full((2, 1), torch.nan)).sum()).backward()
        scaler.step(torch.optim.SGD(norm.parameters(), 1))
        print(norm.running_var.item())
    """
    assert processes.script(tmp_path, source).stdout == "1.0\n"


def test_a_step_whose_autocast_is_not_seen(monkeypatch):
    """As when it is within a compiled graph."""
    monkeypatch.setattr(torch, "autocast", lambda *_: torch.enable_grad())
    assert state(train(rows([3]))) == state(train([*rows()[:3], *rows()[4:]]))


def test_an_ordinary_overflow_keeps_its_statistics():
    ruined_earlier, before = network(), repairs()
    ruined_earlier[0].running_mean.fill_(math.nan)
    found = train(rows(), scale=2.0**127, model=(model := network()).apply(_amplify))
    assert found[1].weight.equal(network().apply(_amplify)[1].weight)  # every step was skipped
    assert model[0].num_batches_tracked == 6 and repairs() == before


def _amplify(module):
    if isinstance(module, nn.Linear):
        module.weight.data *= 1e3


def test_a_graph_that_is_still_to_run_is_not_broken():
    model = network()
    optimiser, grad_scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        first, second = (model(torch.full((5, 3), x)).sum() for x in (math.nan, 1.0))
    grad_scaler.scale(first).backward()
    grad_scaler.step(optimiser)
    second.backward()
    assert model[0].running_mean.eq(0).all()


def test_a_model_that_is_copied_after_the_scaler_is_made():
    expected = state(train([*rows()[:3], *rows()[4:]]))
    assert state(train(rows([3]), copy.deepcopy(network()))) == expected


def test_no_layer_is_kept():
    reference = weakref.ref(train(rows([3]))[0])
    gc.collect()
    assert reference() is None


def test_the_batch_is_named(capsys):
    data = [
        {"image": x, "factor": y, "file_name": f"{number}.jpg", "boxes": torch.ones(1, 4)}
        for number, (x, y) in enumerate(rows([3]))
    ]
    train((x["image"], x["factor"]) for x in DataLoader(data, None))
    found = next(x for x in tritonsafe.repairs() if x["op"] == "running_statistics")
    assert {"name": "3.jpg", "boxes": 1} in found["images"]


@pytest.mark.parametrize(("fused", "launches"), [(False, 2), (True, 7)])
def test_launches_and_syncs_beside_stocks(gpus, fused, launches, configure, monkeypatch):
    def costs(batches):
        """The costs, and the state that they leave."""
        model = network().cuda()
        with gpu_costs.counting() as found:
            train(batches, model, "cuda", fused=fused)
        scaler._keeper().finish()
        return found, state(model)

    configure(watch_nan=0)
    hooks.start(None)
    layers.follow()
    layers._norms.clear()  # of earlier tests

    ours, model = costs(rows(count=7))
    assert "nan" not in str(costs(rows([3]))[1])
    with monkeypatch.context() as patch:
        patch.setattr(keeping, "is_on", False)
        stock, stocks_model = costs(rows(count=7))
        assert "nan" in str(costs(rows([3]))[1])
    assert model == stocks_model
    at_the_start = 4 if fused else 2
    assert ours.launches - stock.launches == at_the_start + 7 * launches
    assert ours.syncs == stock.syncs


@pytest.mark.needs("linux")
def test_two_ranks_in_a_fresh_process(tmp_path):
    source = """
        import torch
        from torch import nn
        from support.forking import start_two_ranks

        def train(bad_rank):
            torch.manual_seed(0)
            layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
            model = nn.parallel.DistributedDataParallel(layers)
            optimiser, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 4)
            torch.manual_seed(rank)
            for step, x in enumerate(torch.rand(6, 5, 3)):
                with torch.autocast("cpu", torch.float16):
                    loss = model(x * (1e6 if (step, rank) == (3, bad_rank) else 1)).float().square().mean()
                optimiser.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimiser)
                scaler.update()
            outputs = [None, None]
            torch.distributed.all_gather_object(outputs, model.eval()(torch.ones(1, 3)).item())
            return outputs

        rank = start_two_ranks()
        print(*train(0), *train(1))
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    stock, ours = (
        processes.script(folder, source, GLOO_SOCKET_IFNAME="lo", TRITONSAFE_DISABLE=is_stock)
        for folder, is_stock in ((tmp_path / "stock", 1), (tmp_path / "ours", 0))
    )
    expected, found = (list(map(float, x.stdout.splitlines()[-2].split())) for x in (stock, ours))
    assert all(map(math.isnan, expected[:2])) and math.isfinite(found[0]) and found[0] == found[1]
    assert found[2:] == expected[2:]  # stock gets over rank 1's, since it broadcasts rank 0's
    assert "repaired running_statistics" in ours.stderr

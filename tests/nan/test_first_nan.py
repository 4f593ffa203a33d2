"""The step and the batch at which NaN began, on a CPU and on a simulated GPU."""

import contextlib
import gc
import itertools
import math
import re
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from support import features, gpu_costs
from tritonsafe._data import steps, tracking
from tritonsafe._nan import hooks, watching

BAD, BAD_STEP = 21, 11
NEEDS_SCALER = pytest.mark.skipif(features.TORCH < (2, 4), reason="a CPU has no GradScaler")


@pytest.fixture(autouse=True)
def _a_new_run():
    tracking._forget(), steps._forget()
    yield
    assert watching.is_on


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda":
        request.getfixturevalue("gpus")
    return torch.device(request.param)


def scenes(fault=None, count=140):
    def scene(index):
        boxes = torch.tensor([[1.0, 1, 4, 5], [2, 2, 5, 7]])
        sample = {"image": torch.ones(3, 2, 2), "boxes": boxes, "file_name": f"{index}.jpg"}
        if fault and index == BAD:
            fault(sample)
        return sample

    return list(map(scene, range(count)))


def no_width(sample):
    sample["boxes"][1, 2] = 2


def nan_pixel(sample):
    sample["image"][2, 1, 0] = math.nan


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, batch):
        device = self.stem.weight.device
        guess = self.head(self.stem(batch["image"].to(device).mean((2, 3))))
        widths = (batch["boxes"][..., 2] - batch["boxes"][..., 0]).to(device)
        return (guess - widths.log()).square().mean()


def is_bad(batch):
    return f"{BAD}.jpg" in batch["file_name"]


def root_of_zero(loss, batch, model):
    """The loss is finite, and its gradient is not."""
    return loss + (loss * 0).sqrt() if is_bad(batch) else loss


def train(data, place="cpu", spoil=None, rate=0.01, every=1, scaler=None, model=None, **options):
    torch.manual_seed(0)
    model = (model or Model()).to(place)
    optimiser = torch.optim.SGD(model.parameters(), rate)
    for step, batch in enumerate(DataLoader(data, 2, **options), 1):
        loss = model(batch)
        loss = spoil(loss, batch, model) if spoil else loss
        (scaler.scale(loss) if scaler else loss).backward()
        if step % every == 0:
            (scaler.step(optimiser), scaler.update()) if scaler else optimiser.step()
            optimiser.zero_grad()
    return model


def warning(capsys):
    """The only one."""
    text = capsys.readouterr().err
    assert text.count("tritonsafe: ") == 1, text
    return text


@pytest.mark.parametrize("every", [1, 4])
def test_a_faulty_box(place, every, capsys):
    train(scenes(no_width), place, every=every)
    text = warning(capsys)
    assert f"the loss was not finite at step {BAD_STEP}. The weights are ruined." in text
    assert text.endswith("[21] 21.jpg (2 objects): a box has no area (row 1: 2, 2, 2, 7).\n")


@pytest.mark.needs("linux")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("fault", [nan_pixel, no_width])
def test_a_faulty_sample_with_and_without_workers(fault, workers, capsys):
    train(scenes(fault, 40), num_workers=workers)
    cause = "it holds NaN or infinity" if fault is nan_pixel else "a box has no area"
    assert f"[21] 21.jpg (2 objects): {cause}" in warning(capsys)


def test_boxes_that_are_sizes(capsys):
    data = scenes(count=40)
    for sample in data:
        sample["boxes"] = torch.tensor([[9.0, 9, 2, 2], [7, 7, 3, 0 if sample is data[BAD] else 3]])
    train(data, model=Model(), spoil=None, rate=0, collate_fn=_as_corners)
    assert "a box has no area (row 1: 7, 7, 3, 0)" in warning(capsys)


def _as_corners(samples):
    boxes = torch.stack([x["boxes"] for x in samples])
    heights = torch.stack([boxes[..., 0] * 0, boxes[..., 0], boxes[..., 3], boxes[..., 3]], -1)
    return {"image": torch.stack([x["image"] for x in samples]), "boxes": heights}


def test_a_fault_that_the_run_has_survived_is_not_blamed(capsys):
    data = scenes(count=40)
    for sample in data:
        sample["boxes"][0, 3] = 1  # it has no height
    train(data, spoil=root_of_zero)
    assert "no area" not in warning(capsys)


@pytest.mark.parametrize("every", [1, 4])
def test_a_gradient_and_not_the_next_batch(place, every, capsys):
    train(scenes(), place, root_of_zero, every=every)
    text = warning(capsys)
    assert f"a gradient was not finite at step {BAD_STEP}, although the loss was" in text
    assert "21.jpg" in text and "22.jpg" not in text and "set_detect_anomaly" in text


def test_a_gradient_that_reaches_only_the_last_layer(capsys):
    def spoil(loss, batch, model):
        return loss + (model.head.bias * 0).sqrt().sum() if is_bad(batch) else loss

    train(scenes(), spoil=spoil)
    text = warning(capsys)
    assert f"after step {BAD_STEP}." in text and "21.jpg" in text and "22.jpg" not in text


def test_weights_that_no_loss_shows_are_found_within_50_steps(place, capsys):
    model = Model()
    model.spare = nn.Parameter(torch.ones(3))

    def spoil(loss, batch, model):
        if "4.jpg" in batch["file_name"]:
            model.spare.data[0] = math.nan
        return loss + model.spare[1] * 0

    train(scenes(count=2 * 52), place, spoil, model=model)
    assert re.search(r"stopped being finite between steps 2 and \d+\.\n$", warning(capsys))


def test_a_second_model_while_the_first_is_kept(place, capsys):
    first = train(scenes(), place)
    train(scenes(), place, root_of_zero)
    assert f"a gradient was not finite at step {70 + BAD_STEP}" in warning(capsys) and first


def test_each_ruin_of_a_sweep(capsys):
    kept = [train(scenes(no_width), "cpu") for _ in range(2)]
    assert capsys.readouterr().err.count("21.jpg (2 objects): a box") == len(kept)


def test_two_models_in_turn(place, capsys):
    models = [Model().to(place) for _ in range(2)]
    optimisers = [torch.optim.SGD(x.parameters(), 0.01) for x in models]
    for batch in DataLoader(scenes(), 2):
        for model, optimiser in zip(models, optimisers):
            optimiser.zero_grad()
            loss = model(batch)
            (root_of_zero(loss, batch, model) if model is models[0] else loss).backward()
            optimiser.step()
    text = warning(capsys)
    assert f"gradient was not finite at step {2 * BAD_STEP - 1}" in text and "21.jpg" in text


def test_accumulated_steps_that_cannot_be_told_apart_are_all_named(capsys):
    def spoil(loss, batch, model):
        return loss + (model.head.bias * 0).sqrt().sum() if is_bad(batch) else loss

    train(scenes(), spoil=spoil, every=4)
    text = warning(capsys)
    assert "probably one of these" in text and re.findall(r"\[(\d+)]", text) == [
        *map(str, range(16, 24))
    ]


def test_a_loop_that_skips_every_loss_once_it_is_nan(place, capsys):
    model = Model().to(place)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for batch in DataLoader(scenes(), 2):
        if (loss := root_of_zero(model(batch), batch, model)).isfinite():
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    assert f"at step {BAD_STEP}, although the loss was. The weights are ruined" in warning(capsys)


def test_a_loss_that_climbs(place, capsys):
    train(scenes(), place, rate=0.6)
    assert "The loss had been climbing" in warning(capsys)


@NEEDS_SCALER
def test_steps_that_a_scaler_skips_are_no_warning(capsys):
    def in_half(loss, *_):
        return loss.half().view(1)

    scaler = torch.amp.GradScaler("cpu", 2.0**24)
    model = train(scenes(), spoil=in_half, scaler=scaler)
    hooks._at_exit()
    assert scaler.get_scale() < 2**20 and model.stem.weight.isfinite().all()
    assert capsys.readouterr().err == ""


@NEEDS_SCALER
def test_overflow_under_float16(capsys):
    def overflow(loss, batch, _):
        return (loss.half() * (1e4 if is_bad(batch) else 1) * (1e4 if is_bad(batch) else 1)).float()

    train(scenes(), spoil=overflow, scaler=torch.amp.GradScaler("cpu"))
    text = warning(capsys)
    assert f"at step {BAD_STEP}. The weights are still finite." in text and "float16" in text


@NEEDS_SCALER
def test_a_scaler_that_skips_every_step(capsys):
    train(scenes(), spoil=lambda x, *_: x + (x * 0).sqrt(), scaler=torch.amp.GradScaler("cpu"))
    assert "a gradient was not finite at step 1," in warning(capsys)


@pytest.mark.parametrize("is_model_kept", [True, False])
def test_the_last_step_is_told_at_exit(place, is_model_kept, capsys):
    model = train(scenes(count=BAD + 1), place, root_of_zero)
    assert capsys.readouterr().err == ""
    if not is_model_kept:
        del model
        gc.collect()
    hooks._at_exit()
    assert f"a gradient was not finite at step {BAD_STEP}" in warning(capsys)


def test_a_loop_that_drops_its_bad_gradients_is_left_alone(place, capsys):
    model = Model().to(place)
    for batch in DataLoader(scenes(), 2):
        root_of_zero(model(batch), batch, model).backward()
        model.zero_grad()
    hooks._at_exit()
    assert capsys.readouterr().err == ""


def test_scaling_by_hand_is_no_warning(capsys):
    model, scale = Model(), 2.0**20
    for batch in DataLoader(scenes(), 2):
        model.zero_grad()
        (model(batch).half() * scale).backward()
        scale /= 1 if model.stem.weight.grad.isfinite().all() else 2
    hooks._at_exit()
    assert scale < 2**17 and capsys.readouterr().err == ""


def test_a_weight_that_is_a_mask(place, capsys):
    model = Model()
    model.mask = nn.Parameter(torch.tensor([0, -math.inf]))
    train(scenes(), place, lambda x, *_: x * model.mask.softmax(0)[0], model=model)
    hooks._at_exit()
    assert capsys.readouterr().err == ""


def test_weights_that_were_loaded_ruined(capsys):
    model = Model()
    model.head.bias.data[0] = math.nan
    train(scenes(), model=model)
    assert warning(capsys) == "tritonsafe: the weights were not finite when step 1 began.\n"


def test_a_storage_that_is_freed_between_steps(capsys):
    """As FSDP does. To read it would crash the process."""
    model = Model()
    model.stem.requires_grad_(False)
    storage = getattr(model.head.weight, "untyped_storage", model.head.weight.storage)()
    size = storage.size()
    for batch in DataLoader(scenes(), 2):
        storage.resize_(size)
        model.head.weight.data.fill_(1)
        loss = model(batch)
        model.head.weight.register_hook(lambda _: storage.resize_(0) and None)
        with contextlib.suppress(RuntimeError):
            loss.backward(inputs=[model.head.bias])
        storage.resize_(0)
        hooks._at_exit()
    assert capsys.readouterr().err == ""


def test_nothing_of_the_users_is_kept(place):
    data = scenes(count=8)
    model = train(data, place, collate_fn=torch.utils.data.dataloader.default_collate)
    alive = [weakref.ref(x) for x in (*model.parameters(), *(x["boxes"] for x in data))]
    del model, data
    gc.collect()
    assert not any(x() is not None for x in alive)


def test_the_off_switch(configure, capsys):
    configure(watch_nan=0)
    train(scenes(no_width))
    assert capsys.readouterr().err == ""


def test_launches_and_syncs_beside_stocks(gpus, configure):
    def launches():
        weights = [nn.Parameter(torch.ones(3, device="cuda")) for _ in range(40)]
        batches = iter(DataLoader(range(999)))
        torch.cuda.set_sync_debug_mode("error")
        for _ in itertools.islice(batches, 64):
            sum(weights).sum().backward()
        with gpu_costs.counting() as found:
            for _ in itertools.islice(batches, 45):
                sum(weights).sum().backward()
        return found.launches

    ours = launches()
    (watch,) = hooks._watches.values()
    assert 95 < len(watch.judge.steps) < 109  # so they were read, and some steps late
    configure(watch_nan=0)
    assert ours - launches() == 61

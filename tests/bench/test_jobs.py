"""`--op jobs`. No test here asserts a speed."""

import json
import re

import pytest
import torch
from torch import nn

from tritonsafe._cli.main import main
from tritonsafe_bench import machine, table
from tritonsafe_bench.contest import OURS
from tritonsafe_bench.jobs import data_sets, measure, process
from tritonsafe_bench.jobs.clock import PARTS, Clock

CPU = torch.device("cpu")


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A dense data set's yaml, as a user would have it."""
    pytest.importorskip("PIL")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(machine, "copy_bandwidth", lambda _: 1e9)  # which takes a second
    counts = {"train": 4, "val": 1}
    return data_sets.generate(data_sets.RECIPES["dense"], counts, 128, tmp_path / "cells")


def bench(data, *options):
    output = data.parent.parent / "results"
    options = "--quick", "--device", "cpu", "--data", data, "--output", output, *options
    status = main(["bench", "--op", "jobs", *map(str, options)])
    return status, json.loads((output / "results.json").read_text())["cases"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "patched"),
    [
        pytest.param(
            measure.MODELS[0],
            "project_masks_on_boxes",
            marks=[pytest.mark.needs("torchmetrics", "pycocotools"), pytest.mark.extra],
            id="mask_rcnn",
        ),
        pytest.param(
            measure.MODELS[1],
            "TaskAlignedAssigner._forward",
            marks=pytest.mark.needs("ultralytics"),
            id="yolo",
        ),
    ],
)
def test_a_job_ends_as_stock_does(model, patched, data, monkeypatch, capsys):
    monkeypatch.setattr(measure, "MODELS", [model])
    before = sorted(data.parent.rglob("*"))
    status, (entry,) = bench(data)
    ours, stock = entry["contenders"]
    assert (status, ours["outcome"], stock["outcome"]) == (0, "ok", "ok"), entry
    for key in ("weights_sha256", "predictions_sha256", "metrics"):
        assert ours[key] == stock[key]
    assert any(target.endswith(patched) for target in ours["patches"]) and not stock["patches"]
    for row in (ours, stock):
        assert sum(row["parts_s"].values()) == pytest.approx(row["median_s"])
        assert all(row["parts_s"][part] > 0 for part in PARTS)
        assert row["predictions_per_image"] > 30
    assert "the same weights, predictions and metrics" in capsys.readouterr().out
    assert sorted(data.parent.rglob("*")) == before


RUN = {
    "outcome": "ok",
    **dict.fromkeys(["median_s", "p25_s", "p75_s", "startup_s", "predictions_per_image"], 4.0),
    "parts_s": dict.fromkeys(PARTS, 1.0),
    "weights_sha256": "a",
    "predictions_sha256": "a",
    "metrics": {"map": 0.5, "map_large": float("nan")},
}


@pytest.mark.parametrize(
    ("changes", "status", "said"),
    [
        ([{}, {}], 0, "the same weights"),
        ([{"weights_sha256": "b"}, {}, {}], 1, "WRONG it has other weights"),
        ([{"predictions_sha256": "b"}, {}, {}], 1, "WRONG it has other predictions"),
        ([{"metrics": {"map": 0.4}}, {}, {}], 1, "WRONG it has other metrics"),
        ([{"weights_sha256": x} for x in "abc"], 0, "UNCHECKED two runs of stock differ"),
        ([{}, {"outcome": "out of memory"}], 0, "UNCHECKED stock did not end"),
    ],
)
def test_the_verdict(changes, status, said, data, monkeypatch, capsys):
    runs = iter(changes)
    monkeypatch.setattr(measure, "MODELS", [measure.MODELS[0]._replace(needs=())])
    monkeypatch.setattr(measure, "run_once", lambda *args: {"name": args[-1], **RUN, **next(runs)})
    found, (entry,) = bench(data)
    assert found == status and said in capsys.readouterr().out
    assert ("median_s" in entry["contenders"][0]) == (status == 0)


def test_a_job_that_fails_is_a_result(data):
    model = measure.MODELS[0]._replace(module="absent")
    job = measure.Job(model, model.quick, "cells", data_sets.read(data))
    row = measure.run_once(job, job.data, CPU, OURS)
    assert row["outcome"] == "crashed" and "No module named" in row["detail"]
    entry = measure.measure(job._replace(model=model._replace(needs=("absent",))), CPU)
    assert list(table.lines(entry))[1] == "  skipped: it needs absent"


def test_the_digest_sees_one_bit():
    weights = torch.ones(3)
    nudged = torch.nextafter(weights, torch.tensor([1.0, 1.0, 2.0]))
    assert process.digest([weights]) == process.digest([weights.clone()])
    assert process.digest([weights]) != process.digest([nudged])


def test_each_part_has_its_own_backward_pass(monkeypatch):
    """Two heads with a loss each, as an R-CNN has. Time passes only as these steps spend it."""
    spent = []

    class Spend(torch.autograd.Function):
        @staticmethod
        def forward(context, x, cost):
            context.cost = cost
            spent.append(cost)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            spent.append(2 * context.cost)
            return gradient, None

    class Head(nn.Module):
        def forward(self, x):
            return {"levels": [Spend.apply(x, 100)]}

    monkeypatch.setattr(Clock, "_now", lambda _: sum(spent))
    clock, head, x = Clock(CPU), Head(), torch.ones(1, requires_grad=True)
    clock.mark_network(head, head, then=lambda: "loss")
    head(x)
    clock.start()
    spent.append(7)
    losses = [Spend.apply(head(x)["levels"][0], 1) for _ in range(2)]
    clock.mark_backward("loss", losses)
    sum(losses).backward()
    clock.stop()
    head(x)
    assert (clock.seconds, clock.parts) == (613, dict(zip(PARTS, [7, 600, 6, 0])))


def test_a_large_data_set_is_sampled_evenly_from_folders_and_lists(data):
    (data.parent / "val.txt").write_text("./images/val/000000.jpg\n")
    data.write_text("path: .\ntrain: [../images/train]\nval: val.txt\nnames: {0: cell}\n")
    found = data_sets.read(data, {"train": 2, "val": 2})
    assert [len(sample.polygons) for sample in found.train + found.val] == [150, 200, 150]


LABELS = "labels/train/000000.txt"


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("data.yaml", "train: [", "data.yaml is not YAML"),
        ("data.yaml", "train: images/train", "which has train and val"),
        ("data.yaml", "{train: images/train, val: images/val}", "neither the classes' names"),
        ("data.yaml", "{train: lost, val: images/val, nc: 1}", "lost cannot be read"),
        ("data.yaml", "{train: labels, val: images/val, nc: 1}", "no images in train"),
        ("images/train/000000.jpg", "text", "000000.jpg cannot be read: it is not an image"),
        (LABELS, "\n0 .5 .5 .1 .1", "000000.txt:2 is not a polygon"),
        (LABELS, "0 a b", ":1 has something that is not a number"),
        (LABELS, "1 0 0 0 1 1 1", ":1 has class 1, not 0 to 0"),
        (LABELS, "0 0 0 0 nan 1 1", ":1 has a coordinate that is not from 0 to 1"),
        ("labels/val/000000.txt", "", "no polygons in the images taken from val"),
    ],
)
def test_a_bad_data_set_is_refused_before_anything_runs(file, text, said, data, capsys):
    (data.parent / file).write_text(text)
    with pytest.raises(SystemExit):
        bench(data)
    assert re.search(f"error: --data: .*{re.escape(said)}", capsys.readouterr().err)
    assert not (data.parent.parent / "results").exists()

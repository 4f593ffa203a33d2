"""The drill, and the name of a failing batch, in the real frameworks."""

import json
import os
import re
from pathlib import Path

import pytest

from support import processes
from support.drilling import drill, names, rows, snapshot

TRAINERS = Path(__file__).parent / "programs" / "trainers.py"

FRAMEWORKS = "ultralytics", "mmdet", "detectron2", "lightning", "transformers"

#: Should a drill let `push_to_hub` through, it fails and sends nothing.
OFFLINE = {"HF_HUB_OFFLINE": 1}


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=pytest.mark.needs(x)) for x in FRAMEWORKS]
)
def old_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    first = processes.python(TRAINERS, request.param, "first", cwd=folder, **OFFLINE)
    assert ("TRACKED" in first.stdout) == (request.param not in ("ultralytics", "detectron2"))
    assert sum(x.is_file() for x in (folder / "run").rglob("*")) >= 3
    return request.param, folder


@pytest.mark.needs("sandbox")
def test_a_drill_resumes_an_old_run_and_leaves_it_as_it_was(old_run):
    framework, folder = old_run
    before, words = snapshot(folder), (TRAINERS, framework, "again")
    if framework == "ultralytics":
        processes.write(
            folder.parent, {"yolo": "from ultralytics.cfg import entrypoint; entrypoint()"}
        )
        words = folder.parent / "yolo", "train", "resume", "model=run/weights/last.pt"
    result = drill(folder, *words, status=0, **OFFLINE)
    assert snapshot(folder) == before and "TRACKED" not in result["log"]
    for phase in ("training", "validation"):
        found = rows(result, phase)
        assert (
            "crowd.png" in names(found["most crowded"]) and found["most crowded"]["objects"] >= 60
        )
        assert names(found["all empty"]) <= {"none0.png", "none1.png"}
    assert len(result["loaders"]) == (3 if framework == "lightning" else 2)
    ways = {x["ranked_by"] for x in result["loaders"]}
    assert ways == {"reading" if framework in ("lightning", "transformers") else "labels"}


@pytest.mark.needs("sandbox")
def test_a_drill_blames_the_right_batch(old_run):
    framework, folder = old_run
    before = snapshot(folder)
    result = drill(folder, TRAINERS, framework, "faulty", status=1, **OFFLINE)
    (failed,) = (row for x in result["loaders"] for row in x["batches"] if row["error"])
    assert "crowd.png" in names(failed) and failed["error"] == "ValueError: too many boxes"
    assert snapshot(folder) == before


@pytest.mark.needs("sandbox")
@pytest.mark.extra
def test_a_resume_with_few_steps_left(old_run):
    framework, folder = old_run
    before = snapshot(folder)
    result = drill(folder, TRAINERS, framework, "short", status=0, **OFFLINE)
    assert "crowd.png" in names(rows(result)["most crowded"]) and snapshot(folder) == before


def test_a_death_names_its_batch(old_run):
    """It comes last, since it changes the run."""
    framework, folder = old_run
    mode = "faulty", "--no-hub"
    done = processes.python(
        TRAINERS, framework, *mode, cwd=folder, check=False, TRITONSAFE_REPORT="report", **OFFLINE
    )
    assert "crowd.png (" in done.stderr.rpartition("ValueError: too many boxes")[2], done.stderr[
        -3000:
    ]
    (line,) = (json.loads(x.read_text()) for x in folder.glob("report/deaths-*"))
    assert len(line["batches"]) == (3 if framework == "transformers" else 1)  # it accumulates
    if log := {"mmdet": "*/*.log", "detectron2": "log.txt"}.get(framework):
        assert "crowd.png (" in max(folder.glob(f"run/{log}")).read_text()


@pytest.fixture
def yolo_data(tmp_path):
    """A few batches, with one crowded image and one that ultralytics drops."""
    from plugins.common.scenarios import data_sets

    counts = {**{f"calm{i}": 2 for i in range(14)}, "crowd": 60, "bad": 1, "last": 1}
    data_sets.yolo(tmp_path, 64, counts, (8, 20))
    (tmp_path / "labels/bad.txt").write_text("7 0.5 0.5 0.1 0.1")
    return tmp_path


@pytest.mark.needs("ultralytics", "sandbox")
def test_the_readmes_command(yolo_data):
    (line,) = re.findall(
        r"^\$ tritonsafe drill yolo (.*)", (processes.ROOT / "README.md").read_text(), re.M
    )
    processes.write(yolo_data, {"yolo": "from ultralytics.cfg import entrypoint; entrypoint()"})
    (yolo_data / "labels/calm3.txt").write_text("0 0.5 0.5 0 0.1")
    before = snapshot(yolo_data)
    command = (
        "-m",
        "tritonsafe",
        "drill",
        "yolo",
        *line.split(),
        "imgsz=64",
        "batch=7",
        "plots=False",
    )
    output = processes.python(*command, cwd=yolo_data).stdout
    ending = output.splitlines()[-2:]
    assert "boxes with no area" in output
    assert ending[0] == "Verdict: passed" and snapshot(yolo_data) == before
    assert "has dropped 1 of 17 images. `tritonsafe scan`" in ending[1]


@pytest.mark.needs("ultralytics", "sandbox")
def test_ultralytics_halves_a_batch_that_ran_out_of_memory(yolo_data):
    job = """
        from ultralytics import YOLO
        from ultralytics.utils.loss import v8DetectionLoss
        from plugins.ultralytics.scenarios.models import OFFLINE

        def limited(self, predictions, batch, stock=v8DetectionLoss.__call__):
            if len(batch["cls"]) > 60:
                raise RuntimeError("CUDA out of memory.")
            return stock(self, predictions, batch)

        v8DetectionLoss.__call__ = limited
        YOLO("yolo11n.yaml").train(data="data.yaml", imgsz=64, batch=4, mosaic=0, **OFFLINE)
    """
    result = drill(processes.write(yolo_data, {"job.py": job}), "job.py", status=1)
    assert "Reducing to batch=2" in result["log"]
    assert "the job caught RuntimeError: CUDA out of memory" in result["reasons"][0]
    assert "Lower the batch size" in result["advice"] and "crowd.png" in result["advice"]


@pytest.mark.needs("hydra", "sandbox")
def test_the_real_error_under_hydra(tmp_path):
    job = """
        import os, hydra, torch

        class Data(list):
            def __getitem__(self, index):
                return {"file_name": os.path.abspath(f"{index}.jpg"), "boxes": torch.ones(1 + index, 4)}

        @hydra.main(version_base=None)
        def main(_):
            model = torch.nn.Linear(4, 1)
            for sample in torch.utils.data.DataLoader(Data(range(9)), None):
                model(sample["boxes"]).sum().backward()
                assert len(sample["boxes"]) < 9, "too many"

        main()
    """
    processes.write(tmp_path, {"job.py": job})
    result = drill(tmp_path, "job.py", "hydra.job.chdir=True", "hydra.run.dir=out", status=1)
    assert result["reasons"] == ["training, most crowded: AssertionError: too many"]
    assert f"[8] {tmp_path}/out/8.jpg " in result["advice"] and os.listdir(tmp_path) == ["job.py"]

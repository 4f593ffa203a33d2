"""YOLOv5 and YOLOv7, with a plain `python train.py`."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from support import processes
from support.compare import assert_same, assert_unchanged
from support.features import TORCH

STAND_IN = processes.TESTS / "plugins" / "yolov5" / "stand_in"
NOTE = "set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"

pytestmark = [
    pytest.mark.needs("matplotlib"),
    pytest.mark.skipif(
        TORCH < (2, 6) or hasattr(np, "trapz"), reason="needs today's torch and NumPy"
    ),
]


def train(folder, *args, **variables):
    """The finished process, and the ops that it repaired."""
    report = folder / "report"
    shutil.rmtree(report, ignore_errors=True)
    done = processes.python(
        "train.py", *args, cwd=folder, check=False, TRITONSAFE_REPORT=report, **variables
    )
    lines = (line for path in report.glob("*.jsonl") for line in path.read_text().splitlines())
    return done, {json.loads(line)["op"] for line in lines}


def test_the_stand_in_trains_and_validates(tmp_path):
    folder = shutil.copytree(STAND_IN, tmp_path / "yolo")
    stock, _ = train(folder, TRITONSAFE_DISABLE="yolov5")
    assert stock.stdout == "" and "a view of a leaf Variable" in stock.stderr
    done, repaired = train(folder)
    assert done.stdout.splitlines() == [
        "batches 0 0 1 1 colour 0x1f77b4",
        "cells [1] [3] on cpu",
        "cells [] [] on cpu",
        "all 0.75",
    ]
    assert repaired - {"colours"} == {"add_", "numpy.int", "clamp_", "device", "numpy.trapz"}
    assert done.returncode == 1 and "Weights only load failed" in done.stderr
    assert done.stderr.count(NOTE) == 1


@pytest.mark.parametrize(("home", "name"), [("", "helpers"), ("vendor.yolo.", "utils")])
def test_a_renamed_or_vendored_checkout_is_found(home, name, tmp_path):
    folder = shutil.copytree(STAND_IN, tmp_path.joinpath(*home.split(".")), dirs_exist_ok=True)
    (folder / "utils").rename(folder / name)
    (folder / "train.py").rename(tmp_path / "train.py")
    for path in tmp_path.rglob("*.py"):
        text = path.read_text().replace("from models", f"from {home}models")
        path.write_text(re.sub(r"(from|import) utils", rf"\1 {home}{name}", text))
    assert "a view of a leaf Variable" in train(tmp_path, TRITONSAFE_DISABLE="yolov5")[0].stderr
    done, repaired = train(tmp_path)
    assert done.stdout.splitlines()[-1] == "all 0.75"
    assert repaired >= {"add_", "numpy.int", "clamp_", "device", "numpy.trapz"}
    if not home:
        shown = processes.python(
            "-m", "tritonsafe", "status", cwd=tmp_path, TRITONSAFE_DISABLE="torchvision"
        )
        assert "yolov5: protected" in shown.stdout


def test_the_note_reaches_the_script_and_its_advice_works(tmp_path):
    folder = shutil.copytree(STAND_IN, tmp_path / "yolo")
    (folder / "utils" / "__init__.py").unlink()  # as some forks have
    source = "import utils.loss, argparse, torch\ntorch.save(argparse.Namespace(), 'a.pt')\ntorch.load('a.pt')"
    done = processes.script(folder, source, check=False)
    assert done.returncode == 1 and NOTE in done.stderr.splitlines()[-1]
    assert train(folder, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1)[0].returncode == 0


def test_another_projects_utils_is_untouched(tmp_path):
    """It has even borrowed YOLO's other files."""
    folder = shutil.copytree(STAND_IN, tmp_path / "other")
    (folder / "utils" / "loss.py").write_text(
        "raise SystemExit  # anchor_t\ndef build_targets(): ..."
    )
    source = """
        import torch, models.yolo, utils.datasets, utils.plots, tritonsafe
        print(*(name for module in (models.yolo, utils.datasets, utils.plots) for name in vars(module) if "tritonsafe" in name))
        (plugin,) = (plugin for plugin in tritonsafe.status()["plugins"] if plugin["name"] == "yolov5")
        print(plugin["patches"][0]["detail"])
        utils.datasets.batch_of_each(4, 2)
    """
    done = processes.script(folder, source, check=False)
    assert (
        done.stdout.startswith("\nit is another project's") and "no attribute 'int'" in done.stderr
    )


def test_status_runs_no_more_of_another_project_than_its_package(tmp_path):
    def states(folder):
        shown = processes.python(
            "-m", "tritonsafe", "status", "--json", cwd=folder, TRITONSAFE_DISABLE="torchvision"
        )
        (plugin,) = (x for x in json.loads(shown.stdout)["plugins"] if x["name"] == "yolov5")
        verdicts = {x["framework"]: x["verdict"] for x in json.loads(shown.stdout)["verdicts"]}
        return {x["target"]: x["state"] for x in plugin["patches"]}, verdicts.get("yolov5")

    processes.write(tmp_path, {"utils/__init__.py": "", "utils/plots.py": "open('ran', 'w')"})
    found, verdict = states(tmp_path)
    assert set(found.values()) == {"skipped", "absent"} and verdict is None
    assert not (tmp_path / "ran").exists()
    found, verdict = states(STAND_IN)
    assert found["utils:*"] == found["utils.loss:ComputeLossOTA.build_targets"] == "applied"
    assert verdict == "protected"


def test_a_second_utils_in_the_same_process_is_untouched(tmp_path):
    """torch.hub loads YOLO, and the program then puts its own package back."""
    processes.write(
        tmp_path, {"utils/__init__.py": "", "utils/mine.py": "def f(x, i): return x[i]"}
    )
    source = f"""
        import sys, torch
        sys.path.insert(0, {str(STAND_IN)!r})
        import utils.datasets
        print("__tritonsafe__" in vars(utils.datasets))
        del sys.path[0], sys.modules["utils"]
        import utils.mine
        print("__tritonsafe__" in vars(utils.mine))
    """
    assert processes.script(tmp_path, source).stdout.split() == ["True", "False"]


@pytest.mark.needs("second_device")
@pytest.mark.parametrize(
    "kind", ["stand-in", pytest.param("real", marks=pytest.mark.needs("yolov7"))]
)
def test_yolov7s_loss(kind):
    path = STAND_IN if kind == "stand-in" else Path(os.environ["YOLOV7_CHECKOUT"])
    stock, patched = processes.stock_and_patched("yolov5.yolov7_loss", PYTHONPATH=path)
    assert_unchanged(stock["usual"], patched["usual"])
    assert not patched["usual"].ran.starting_with("repaired")

    assert patched["on_a_device"].error is None, patched["on_a_device"].trace
    assert_same(patched["on_a_device"].value, stock["usual"].value)
    if stock["on_a_device"].error or kind == "stand-in":  # later commits have mended it
        assert "indices should be" in stock["on_a_device"].error
        assert patched["on_a_device"].ran["repaired index"]

    if torch.cuda.is_available():  # the stock code works there
        assert not patched["empty"].ran["repaired device"]
        return
    assert stock["empty"].error and stock["empty_on_a_device"].error
    assert (patched["empty"].value, patched["empty_on_a_device"].value) == ({(0, "cpu")}, {True})
    assert patched["empty"].ran["repaired device"] == 2


def prepare(checkout, folder):
    """A copy that needs no network: no git, no requirements to install, and a font."""
    import cv2
    import matplotlib

    shutil.copytree(checkout, folder, ignore=shutil.ignore_patterns(".git", "runs", "*.pt"))
    (folder / "requirements.txt").write_text("")
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), folder / "Arial.ttf")
    # Boxes of every size, so that even an untrained model finds one and AP is computed.
    boxes = [f"{i % 2} 0.5 0.5 {size} {size}\n" for i, size in enumerate(np.arange(0.1, 1, 0.04))]
    for split, count in (("train", 8), ("val", 2)):
        (folder / "set" / "images" / split).mkdir(parents=True)
        for i in range(count):
            image = np.random.default_rng(i).integers(0, 255, (64, 64, 3), dtype=np.uint8)
            cv2.imwrite(str(folder / "set" / "images" / split / f"{i}.jpg"), image)
            processes.write(folder, {f"set/labels/{split}/{i}.txt": "".join(boxes) * (i < 2)})
    data = {split: str(folder / "set" / "images" / split) for split in ("train", "val")}
    (folder / "set.yaml").write_text(json.dumps({**data, "nc": 2, "names": ["a", "b"]}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        pytest.param("YOLOV5", "models/yolov5s.yaml", marks=pytest.mark.needs("yolov5")),
        pytest.param("YOLOV7", "cfg/training/yolov7-tiny.yaml", marks=pytest.mark.needs("yolov7")),
    ],
)
def test_the_real_checkout_trains_and_validates(name, model, tmp_path):
    folder = prepare(os.environ[f"{name}_CHECKOUT"], tmp_path / "checkout")
    options = "--data set.yaml --epochs 1 --batch-size 2 --img 64 --workers 0 --device cpu"
    arguments = "--weights", "", "--cfg", model, "--noautoanchor", *options.split()
    variables = {"YOLOV5_CONFIG_DIR": folder, "WANDB_MODE": "disabled"}

    def afresh(**more):
        for cache in folder.glob("set/**/*.cache*"):
            cache.unlink()
        done, repaired = train(folder, *arguments, **variables, **more)
        has_validated = any(
            line.split()[:1] == ["all"] for line in (done.stdout + done.stderr).splitlines()
        )
        return done, repaired, has_validated

    stock, _, has_validated = afresh(TRITONSAFE_DISABLE=1)
    assert stock.returncode == 1 and not has_validated and "Weights only" not in stock.stderr
    done, repaired, has_validated = afresh()
    assert has_validated and repaired, done.stderr[-3000:]
    assert done.returncode == 1 and NOTE in done.stderr and list(folder.glob("runs/**/last.pt"))
    done, _ = train(folder, *arguments, **variables, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1)
    assert done.returncode == 0, done.stderr[-3000:]

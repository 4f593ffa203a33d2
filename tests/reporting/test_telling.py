"""Naming images, and the line that says what is protected. Real trainers are in tests/plugins."""

import gc
import logging
import math
import weakref

import pytest
import torch

import tritonsafe
from support import processes
from support.compare import text_of
from tritonsafe._code.callers import callers, variables
from tritonsafe._reporting import images, log
from tritonsafe.plugin import count_boxes, report_repair
from tritonsafe_plugins.common import batches, logs


def step(counts, boxes=None, action=None):
    """torchvision's plugin reads `targets`."""
    targets = [{"image_id": name, "boxes": torch.zeros(n, 4)} for name, n in counts.items()]
    if action:
        return action()
    report_repair("assign", f"{len(targets)} images", boxes=boxes or max(counts.values()))


def named():
    return [image["name"] for repair in tritonsafe.repairs() for image in repair["images"]]


@pytest.mark.parametrize(
    ("boxes", "expected"), [(900, "ab"), (math.inf, "ab"), (500, "ab"), (60, "c")]
)
def test_which_images_of_a_batch(boxes, expected):
    step({"d": 0, "b": 500, "a": 900, "c": 60, "e": 7}, boxes)
    assert named() == [f"image_id {name}" for name in expected]
    assert tritonsafe.repairs()[0]["kind"] == "rescue"


def test_each_once_and_up_to_the_limit(capsys):
    for number in [*range(15), *range(40)]:
        step({number: 900, "calm": 3})
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == len(named()) == images.LIMIT == 20
    assert all(f"image_id {n} (900 boxes)" in line for n, line in enumerate(lines))
    assert ["no more are named" in line for line in lines] == [False] * 19 + [True]
    assert tritonsafe.repairs()[0]["count"] == 55


def test_under_silent_and_raise(configure, capsys):
    configure(on_repair="silent")
    step({"a": 900})
    assert capsys.readouterr().err == "" and named() == ["image_id a"]
    configure(on_repair="raise")
    with pytest.raises(RuntimeError) as caught:
        step({"a": 900})
    assert "Image: image_id a (900 boxes)" in text_of(caught.value)


def test_a_run_of_empty_images_names_the_last(capsys):
    for number in range(200):
        step({number: 0}, action=lambda: count_boxes(0))
    assert "were empty. Image: image_id 199 (0 boxes). The labels" in capsys.readouterr().err


def test_an_ordinary_step_looks_for_no_name(monkeypatch):
    asked = []
    monkeypatch.setattr(images.log, "image_finders", [asked.append])
    for count in (0, 7, 9_999):
        count_boxes(count)
    report_repair("view", "no rows")
    assert asked == [] and tritonsafe.repairs()[0]["kind"] == "repair"
    count_boxes(10_000)
    assert asked == [10_000]


def test_a_plugins_faults_lose_no_message(monkeypatch, capsys):
    monkeypatch.setattr(images.log, "image_finders", [lambda _: 1 / 0, lambda _: [("a.jpg", 9)]])
    monkeypatch.setattr(log, "framework_logs", [lambda _: 1 / 0])
    report_repair("assign", "why", boxes=9)
    assert "why. Image: a.jpg (9 boxes)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sample", "others", "expected"),
    [
        (("first", 40), {}, ["first"]),
        (("first", 3000), {"crowd": 9000, "busy": 80}, ["crowd"]),
        # With mixup, eight busy tiles have as many, and the crowd may not be among them.
        (("first", 3000), {"crowd": 9000, "busy": 400}, []),
        (("first", 3000), {"crowd": 9000, "another": 9000}, []),
        (("first", 3000), dict.fromkeys("abcde", 800), []),
    ],
)
def test_the_images_in_a_mosaic(sample, others, expected):
    assert [
        name for name, _ in batches.source_of_mosaic(sample, {"first": 10, **others})
    ] == expected


def test_looking_for_a_name_keeps_no_tensor_alive_and_leaves_locals_alone():
    def loop():
        batch = torch.zeros(1)
        alive = weakref.ref(batch)
        is_found = next(variables("batch"))[0] is batch
        list(batches.data_sets(callers()))
        del batch
        gc.collect()
        return is_found, alive()

    def main(batch):
        settings = locals()
        assert loop() == (True, None)
        return settings

    assert main(16)["batch"] == 16


def test_a_name_that_a_log_file_cannot_encode(tmp_path, capsys):
    handler = logging.FileHandler(tmp_path / "log.txt", encoding="ascii")
    record = logging.makeLogRecord({"msg": "%s", "args": ("猫 %d.jpg",), "levelno": logging.INFO})
    logs.write_to_files([handler], record)
    handler.close()
    logs.write_to_files([handler], record)
    assert (tmp_path / "log.txt").read_text() == "\\u732b %d.jpg\n"
    assert capsys.readouterr().err == ""


PLUGIN = """
    from tritonsafe import Plugin, Replace
    patches = [Replace(f"nets:{name}", "why", lambda stock: stock()) for name in ("other", "loss")]
    plugin = Plugin("nets_plugin", patches)
"""
PROGRAM = """
    import multiprocessing, os, sys, torch, tritonsafe, nets
    list(torch.utils.data.DataLoader(range(4), batch_size=2))

    def attempt(name, daemon=False, **variables):
        def run():
            os.environ.update(variables)
            tritonsafe.activate()
            nets.loss(), nets.other(), nets.loss()

        print(name, file=sys.stderr, flush=True)
        child = multiprocessing.get_context("fork").Process(target=run, daemon=daemon)
        child.start()
        child.join()

    attempt("alone")
    attempt("rank 0", RANK="0")
    attempt("rank 1", RANK="1")
    attempt("a worker", daemon=True)
    attempt("quiet", TRITONSAFE_QUIET="1")
    attempt("silent", TRITONSAFE_ON_REPAIR="silent")
"""


@pytest.mark.needs("linux")
def test_one_line_on_rank_0_when_a_patch_first_runs(tmp_path):
    processes.install_plugin(tmp_path, "nets_plugin", PLUGIN)
    processes.write(tmp_path, {"nets.py": "def loss(): pass\ndef other(): pass"})
    done = processes.script(tmp_path, PROGRAM, PYTHONPATH=tmp_path)
    line = (
        f"version {tritonsafe.__version__} is protecting nets_plugin (loss, other). "
        "TRITONSAFE_QUIET=1 hides this line."
    )
    assert done.stdout == "" and done.stderr.splitlines() == [
        *("alone", f"tritonsafe: {line}", "rank 0", f"tritonsafe [rank 0]: {line}"),
        *("rank 1", "a worker", "quiet", "silent"),
    ]

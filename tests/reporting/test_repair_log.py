import io
import json
import logging.config
import sys
import threading
import tracemalloc

import pytest
import torch

import tritonsafe
from support import processes
from tritonsafe.plugin import count_boxes, report_repair


@pytest.fixture
def flatten():
    return tritonsafe.guard(lambda: torch.zeros(0, 2).view(0, -1))


def test_the_first_is_logged_and_the_rest_are_counted(flatten, capsys):
    for _ in range(3):
        flatten()
    line = flatten.__code__.co_firstlineno
    (logged,) = capsys.readouterr().err.splitlines()
    assert logged.startswith(
        f"tritonsafe: repaired view at {__file__}:{line}: empty (0, 2) into (0, -1)"
    )
    assert [(r["op"], r["line"], r["count"]) for r in tritonsafe.repairs()] == [("view", line, 3)]


def test_silent_still_counts(flatten, capsys, configure):
    configure(on_repair="silent")
    flatten()
    assert capsys.readouterr().err == "" and len(tritonsafe.repairs()) == 1


def test_raise_stops_a_repair_that_has_no_stock_error(configure):
    configure(on_repair="raise")
    with pytest.raises(
        RuntimeError, match="TRITONSAFE_ON_REPAIR=raise stopped a repair of collate"
    ):
        report_repair("collate", "why")


def test_logging_config_does_not_silence_it(flatten, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tritonsafe"), "disabled", True)  # as dictConfig does
    flatten()
    assert "repaired view" in capsys.readouterr().err


def test_a_closed_stderr_loses_the_message_and_not_the_run(flatten, monkeypatch):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", closed)
    logger = logging.getLogger("tritonsafe")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, logging.StreamHandler(closed)])
    assert flatten().shape == (0, 2)


@pytest.mark.needs("linux")
def test_a_stderr_that_nobody_reads_does_not_change_the_exit_status():
    code = "import os; from tritonsafe._reporting import log; r, w = os.pipe(); os.close(r); os.dup2(w, 2); log.warn('lost')"
    assert processes.python("-c", code, PYTHONUNBUFFERED="", check=False).returncode == 0


def test_threads_lose_no_count(flatten):
    threads = [threading.Thread(target=lambda: [flatten() for _ in range(300)]) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert tritonsafe.repairs()[0]["count"] == 1200


@pytest.mark.slow
def test_memory_stays_flat_over_30000_repairs(configure, tmp_path):
    configure(report=tmp_path)
    flatten = tritonsafe.guard(lambda x: x.view(0, -1))
    inputs = [torch.zeros(0, width + 2) for width in range(1000)]
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(30):
            for x in inputs:
                flatten(x)
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert tritonsafe.repairs()[0]["count"] == 30_000
    assert sizes[-1] - sizes[1] < 100_000


def test_users_text_stays_text(configure, tmp_path, capsys):
    configure(report=tmp_path / "new folder")
    report_repair("%s {0}", 'a "quoted"\nline %d {count}')
    (path,) = (tmp_path / "new folder").iterdir()
    (line,) = map(json.loads, path.read_text().splitlines())
    assert (line["version"], line["op"], line["detail"]) == (
        1,
        "%s {0}",
        'a "quoted"\nline %d {count}',
    )
    assert "repaired %s {0} at" in capsys.readouterr().err


@pytest.mark.needs("linux")
def test_each_process_sums_up_its_own_at_exit(tmp_path):
    done = processes.script(
        tmp_path,
        """
        import multiprocessing, os, torch, tritonsafe
        @tritonsafe.guard
        def repeat(count):
            for _ in range(count):
                torch.zeros(0, 2).view(0, -1)
        repeat(3)
        child = multiprocessing.get_context("fork").Process(target=repeat, args=(5,))
        child.start()
        child.join()
        os.chdir("/")
        """,
        TRITONSAFE_REPORT="reports",
    )
    assert [line.split(" at ")[0] for line in done.stderr.splitlines() if " x " in line] == [
        "  5 x view",
        "  3 x view",
    ]
    assert sorted(
        json.loads(path.read_text())["count"] for path in (tmp_path / "reports").iterdir()
    ) == [3, 5]


def test_labels_that_look_faulty(capsys):
    for count in [0] * 150 + [9_999] + [0] * 150:
        count_boxes(count)
    assert capsys.readouterr().err == ""
    for count in [0] * 500 + [20_000] * 2:
        count_boxes(count)
    empty, crowd = capsys.readouterr().err.splitlines()
    assert "200 inputs in a row" in empty and "20,000 boxes" in crowd


RELEASED_FIELDS = {"version", "rank", "pid", "op", "file", "line", "detail", "count"}


def test_label_warnings_are_in_the_report_and_are_no_repairs(configure, tmp_path, capsys):
    configure(report=tmp_path, on_repair="raise")
    for count in [0] * 200 + [20_000]:
        count_boxes(count, "a.jpg")
    (path,) = tmp_path.iterdir()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert all(line.keys() == {*RELEASED_FIELDS, "kind", "images"} for line in lines)
    assert [(x["version"], x["kind"], x["op"], x["count"], x["images"]) for x in lines] == [
        (1, "warning", "empty_labels", 1, []),
        (1, "warning", "crowded_labels", 1, [{"name": "a.jpg", "boxes": 20_000}]),
    ]
    assert tritonsafe.repairs() == []

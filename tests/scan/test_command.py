"""What the command prints, draws and returns."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from scan import samples
from support import processes
from tritonsafe import _scan
from tritonsafe._scan import discovery

BOX = (0, 1, 1, 9, 9)
NASTY = "a\x1b[2J\x9b\u202e\n$\\x{$東京"


def test_the_text(write, run):
    write(samples.coco({"big": [BOX] * 1500, "one": [BOX], **{f"e{n}": [] for n in range(1200)}}))
    status, out, err = run("labels.json", "--top", 2)
    assert (status, err) == (0, "")
    for text in [
        "COCO labels: 1,202 images, 1,501 boxes, in 1 split\n",
        "median 0, mean 1.2, 90% up to 0, 99% up to 0, max 1,500\n",
        "Most crowded:\n    1,500  big.jpg\n        1  one.jpg\n",
        "Empty images: 1,200\n    e0.jpg\n    e1.jpg\n    and 1,198 more\n",
        "Duplicate boxes: 1,499 in 1 image\n    1,499  big.jpg\n",
        "Degenerate boxes: none\n",
        "  pycocotools loads 1,202 images, 1,501 boxes\n",
        "Over COCO's 100 detections: 1 image, which caps recall at 6.7%.",
        "Memory at 640 px, estimated",
        "mosaics, 16 x 3,000 ",
        " GB ",
        "`tritonsafe drill`",
    ]:
        assert text in out


def test_json_names_every_image_that_fails_a_gate(write, run):
    write(samples.coco({f"{n}": [BOX] * 2 for n in range(30)}))
    done = run(".", "--json", "--top", 1, "--max-boxes", 1, "--fail-on", "any")
    assert done.out.count('.jpg", "boxes": 2') == done.out.count('.jpg", "boxes": 1') == 30
    assert '"failed": ["duplicate", "max-boxes"]' in done.out


@pytest.mark.parametrize(
    ("flags", "failed"),
    [
        ("", ""),
        ("--fail-on degenerate,non-finite,out-of-frame --max-boxes 2", ""),
        ("--fail-on duplicate --fail-on degenerate", "duplicate"),
        ("--fail-on any", "empty, duplicate"),
        ("--max-boxes 1", "max-boxes"),
    ],
)
def test_gates_cover_every_split(flags, failed, write, run):
    write({"train.json": samples.coco_document({"a": [BOX]})})
    write({"val.json": samples.coco_document({"a": [BOX, BOX], "b": []})})
    done = run(".", *flags.split())
    assert done.status == bool(failed) and "3 images" in done.out
    assert done.err == (failed and f"tritonsafe scan: failed on {failed}\n")


@pytest.mark.parametrize(
    ("kind", "fields", "line"),
    [
        (
            "dropped",
            {"category_id": 9},
            "Dropped by mmdet: its category_id is not in categories, as written (1)",
        ),
        ("misread", {"id": 2}, "Misread by pycocotools: a later annotation has the same id"),
        (
            "fatal",
            {"area": None},
            "Fatal to pycocotools and mmdet: area is missing or not a number (1)",
        ),
    ],
)
def test_what_a_loader_gets_wrong_is_a_gate(kind, fields, line, write, run):
    document = samples.coco_document({"a": [BOX], "b": [BOX]})
    document["annotations"][0].update(fields)
    write({"a.json": document})
    status, out, _ = run(".")
    assert status == 0 and line in out and "\n    b.jpg  (annotations[0])\n" in out
    assert [run(".", "--fail-on", x).status for x in (kind, "any", "empty,malformed")] == [1, 1, 0]


@pytest.mark.needs("linux")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_full_disk_behind_stdout(flags, write):
    write(samples.coco())
    command = [sys.executable, "-m", "tritonsafe", "scan", ".", *flags]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    said = "tritonsafe: error: could not write its output: No space left on device\n"
    assert (done.returncode, done.stderr) == (2, said)


@pytest.mark.parametrize("flags", ["--fail-on dupes", "--batch 0", "--imgsz big", "--top -1"])
def test_bad_flags(flags, write, refusal):
    write(samples.coco())
    assert refusal(".", *flags.split()).startswith(f"argument {flags.split()[0]}")


def test_names_are_never_escapes(write, run, scan):
    write(samples.coco({f"{NASTY}\udcff": [BOX]}))
    write({f"bad/{NASTY}.txt": "0 1 2"})
    for done in (run("labels.json"), run(f"bad/{NASTY}.txt"), run("labels.json", NASTY)):
        assert "a\\x1b[2J\\x9b\\u202e\\n$\\x{$東京" in done.out + done.err
    assert scan("labels.json")["splits"][0]["most_crowded"][0]["name"] == f"{NASTY}\udcff.jpg"


def test_the_bar_is_drawn_on_a_terminal(write, run, monkeypatch):
    write({f"{NASTY}.json": samples.coco_document({"a": [BOX] * 1200}), "other.json": []})
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    assert "0/1,200" not in run(".").out
    assert "0/1,200 boxes" in terminal.getvalue() and "\x1b" not in terminal.getvalue()


def test_a_fresh_process_needs_no_torch_nor_utf8_and_changes_no_file(write, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    write(samples.dota({"東京": [BOX]}))
    before = state()
    code = (
        "import sys; from tritonsafe._cli.main import main; main(['scan', '.']);"
        "print({'torch', 'matplotlib', 'PIL', 'cv2'} & set(sys.modules))"
    )
    done = processes.python("-c", code, cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert "1  \\u6771\\u4eac.txt\n" in done.stdout and done.stdout.endswith("set()\n")
    assert done.stderr == "" and state() == before


def test_a_missing_matplotlib_is_said_before_any_work(write, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "tritonsafe._scan.plot", raising=False)
    monkeypatch.delattr(_scan, "plot", raising=False)
    assert refusal("absent", "--plot", "a.png").endswith("pip install matplotlib")


@pytest.mark.needs("matplotlib")
class TestPlot:
    def test_the_curve(self, write):
        from tritonsafe._scan import plot

        write(samples.coco({"a": [], "b": [BOX] * 2, "c": [BOX] * 2, "d": [BOX] * 7}))
        (axes,) = plot.draw(discovery.read(".")).axes
        assert axes.lines[0].get_xydata().tolist()[1:] == [[0, 4], [2, 3], [7, 1]]
        assert axes.get_legend().get_texts()[0].get_text() == "labels.json: up to 7, in d.jpg"

    @pytest.mark.filterwarnings("error::UserWarning")
    @pytest.mark.parametrize(
        ("name", "magic"), [("a.PNG", b"PNG"), ("a.pdf", b"PDF"), ("a.svg", b"svg")]
    )
    def test_an_earlier_plot_may_be_replaced(self, name, magic, write, run):
        from tritonsafe._scan import plot

        write(samples.coco({f"{NASTY}\udcff": [BOX]}))
        assert run(".", "--plot", name).status == 0
        assert magic in Path(name).read_bytes()[:200] and plot.objection(Path(name)) is None
        assert sorted(os.listdir()) == [name, "labels.json"]

    def test_nothing_else_is(self, write, refusal):
        write(samples.yolo())
        assert "not an earlier plot" in refusal(".", "--plot", "images/crowd.png")
        assert "must end in" in refusal(".", "--plot", "labels/crowd.txt")
        assert "folder is missing" in refusal(".", "--plot", "absent/a.png")

    def test_a_full_disk_leaves_nothing(self, write, run, monkeypatch):
        def write_half(path, data):
            path.touch()
            raise OSError(28, "No space left on device")

        write(samples.coco())
        monkeypatch.setattr(Path, "write_bytes", write_half)
        done = run(".", "--plot", "a.svg")
        assert done.status == 2 and done.err.endswith("a.svg: No space left on device\n")
        assert os.listdir() == ["labels.json"]

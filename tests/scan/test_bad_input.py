"""Input that cannot be read gets one line, with the file and the place."""

import json
import random
from pathlib import Path

import pytest

from scan import samples

ROW = "0 .5 .5 .2 .2\n"


def coco(**fields):
    good = {"image_id": 1, "bbox": [1, 1, 5, 5]}
    return {"images": [{"id": 1}], "annotations": [good, {**good, **fields}]}


def voc(inner):
    return f"<annotation><object>{inner}</object></annotation>"


CASES = [
    ("a.json", '{"images": [],\n "annotations": [{"id"', "line 2, column 23: cut short"),
    ("a.json", "", "line 1, column 1"),
    ("a.json", b'{\n"caf\xe9": 1}', "line 2: invalid continuation byte; save the file as UTF-8"),
    ("a.json", "[" * 200_000, "nested too deeply"),
    ("a.json", [], "not COCO labels"),
    ("a.json", {"images": {}, "annotations": []}, "images: expected a list, got {}"),
    ("a.json", {"images": [{"id": 1}, 7], "annotations": []}, "images[1]: expected an object"),
    ("a.json", {"images": [{}], "annotations": []}, "images[0].id: missing"),
    ("a.json", {"images": [{"id": 1, "width": [2]}], "annotations": []}, "images[0].width"),
    ("a.json", coco(bbox=[1, 2, 3]), "annotations[1].bbox: expected [x, y, width, height]"),
    ("a.json", coco(bbox="1234"), "annotations[1].bbox"),
    ("a.json", coco(bbox=[[1], [2], [3], [4]]), "annotations[1].bbox"),
    ("a.json", coco(bbox=[1, 2, 3, 10**400]), "annotations[1].bbox"),
    ("a.json", coco(image_id=[1]), "annotations[1].image_id"),
    ("a.json", coco(iscrowd="no"), "annotations[1].iscrowd: expected 0 or 1, got 'no'"),
    ("a.xml", "<annotation>\n<object>", "line 2, column 9: cut short"),
    ("a.xml", "<?xml version='1.0' encoding='none'?><a/>", "line 1: unknown encoding"),
    ("a.xml", "<a>" * 5_000 + "</a>" * 5_000, "not Pascal VOC labels"),
    ("a.xml", voc(""), "annotation/object[1]/bndbox: missing"),
    (
        "a.xml",
        voc("<bndbox><xmin>1,5</xmin></bndbox>"),
        "annotation/object[1]/bndbox/xmin: expected",
    ),
    ("a.txt", ROW + "\n0 .5 .5", "line 3: expected a class and then a box"),
    ("a.txt", ROW + "0 .5 .5 .2 .2 .9", "line 2: expected a class and then a box"),
    ("a.txt", "0 0,5 .5 .2 .2", "line 1: expected a number, got '0,5'"),
    ("a.txt", ".5 .5 .2 .2 0", "line 1: expected a class of 0, 1, 2"),
    ("a.txt", ROW.encode("utf-16"), "line 1: invalid start byte; save the file as UTF-8"),
    ("a.txt", "gsd:1\n1 1 9 1 9 9 1", "line 2: expected x1 y1"),
    ("a.txt", "./a.jpg\n./ima", "line 2: expected the path of an image"),
    ("a.txt", "absent/a.jpg", "line 1: there is no folder absent"),
    ("a.yaml", "train: x\nnames: [a, b", "line 2, column 13: cut short"),
    ("a.yaml", "train: !!python/object/apply:os.getcwd []", "line 1, column 8"),
    ("a.yaml", "train: 2024-13-45", "not YAML (month"),
    ("a.yaml", "- " * 2_000, "nested too deeply"),
    ("a.yaml", "- train", "not a YOLO data set's yaml"),
    ("a.yaml", "train: [{a: b}]", "train[0]: expected a path"),
    ("a.yaml", "train: &a [*a]", "train[0]: expected a path"),
    ("a.yaml", "train: x\npath: 3", "path: expected a path, got 3"),
    ("a.yaml", "train: x\nnc: many", "nc: expected a positive whole number"),
    ("a.yaml", "train: x\nnames: 3", "names: expected a list"),
    ("a.yaml", "train: x\nkpt_shape: 17", "kpt_shape: expected"),
    ("a.yaml", "train: x", "train: found nothing at x"),
    ("a.yaml", 'train: "~\\ud800"', "train: found nothing at ~\\ud800"),
    ("a.zip", "", "expected a folder, or"),
]


@pytest.mark.parametrize(("name", "content", "message"), CASES, ids=[case[2] for case in CASES])
def test_the_file_and_the_place(name, content, message, write, refusal):
    write({name: content})
    said = refusal(name)
    assert said.startswith(f"{name}: {message}") and "\n" not in said


@pytest.mark.parametrize("writer", samples.WRITERS)
def test_a_cut_file_in_a_folder_is_not_passed_over(writer, write, refusal):
    contents = writer()
    name = min(name for name in contents if not name.endswith(".png"))
    text = contents[name] if isinstance(contents[name], str) else json.dumps(contents[name])
    write({**contents, name: text[:4]})
    assert refusal(".").startswith(f"{name}: line 1")


def test_keypoints_need_their_shape(write, refusal):
    write({"labels/a.txt": "0 .5 .5 .2 .2 .5 .5 2", "a.yaml": "train: images\nkpt_shape: [2, 3]"})
    assert refusal("labels").endswith("pass a yaml that has kpt_shape")
    assert (
        refusal("a.yaml") == "labels/a.txt: line 1: expected 11 numbers for this kpt_shape, got 8"
    )


def test_paths_that_lead_nowhere(write, refusal):
    write({"nothing/notes.txt": "hello", **{f"{name}/labels/a.txt": ROW for name in "abc"}})
    Path("a/labels/b.txt").symlink_to("gone")
    Path("b/labels/up").symlink_to("..")
    Path("c/labels/b.txt").symlink_to("b.txt")
    assert refusal("absent") == "absent: No such file or directory"
    assert refusal("nothing") == "nothing: found no COCO or YOLO or VOC or DOTA labels"
    assert refusal("a") == "a/labels/b.txt: No such file or directory"
    assert refusal("b") == "b/labels/up: symbolic links lead in a loop back to b"
    assert refusal("c") == "c/labels/b.txt: Too many levels of symbolic links"


def test_any_value_anywhere_in_coco_is_read_or_refused(write, run):
    rng, statuses = random.Random(0), set()
    values = [
        None,
        True,
        -1,
        1e308,
        10**400,
        "",
        "x",
        "\ud800",
        [],
        [[]],
        [1, 2, 3, {}],
        {"bbox": 1},
    ]
    for _ in range(100):
        parent = document = samples.coco_document()
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not isinstance(parent[key], (dict, list)) or rng.random() < 0.15:
                break
            parent = parent[key]
        parent[key] = rng.choice(values)
        write({"a.json": document})
        statuses.add(run("a.json", "--batch", 1, *rng.choice([[], ["--json"]])).status)
    assert statuses == {0, 2}

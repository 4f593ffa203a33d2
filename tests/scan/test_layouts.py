"""Finding the labels in the folders that users have."""

from pathlib import Path

import pytest

from scan import samples
from scan.samples import PNG

SMALL = {"a": [(0, 1, 1, 9, 9)], "b": []}
BOTH = {"train": (6, 16), "val": (2, 1)}
ROW = "0 .5 .5 .2 .2\n"


def yolo_folders(root="set"):
    return {
        **samples.yolo(samples.SCENE, f"{root}/labels/train", f"{root}/images/train"),
        **samples.yolo(SMALL, f"{root}/labels/val", f"{root}/images/val"),
    }


def test_a_coco_download(write, scan):
    others = {
        "annotations/captions_train2017.json": "never opened",
        "annotations/person_keypoints_val2017.json": samples.coco_document(),
        "extra/mine.json": {"images": [], "annotations": [{"caption": "a cat"}]},
        "results.json": [{"bbox": [1, 1, 1, 1]}],
    }
    write({**others, "train2017/a.jpg": PNG})
    write({"annotations/instances_train2017.json": samples.coco_document()})
    write({"annotations/instances_val2017.json": samples.coco_document(SMALL)})
    report = scan(".")
    assert samples.totals(report) == {f"annotations/instances_{k}2017.json": BOTH[k] for k in BOTH}
    assert sorted(samples.notes(report)["skipped"]) == sorted(others)


def test_splits_come_in_the_order_of_their_use(write, scan):
    names = [f"{split}/_annotations.coco.json" for split in ("train", "valid", "test")]
    write({"README.roboflow.txt": "Exported", **{n: samples.coco_document() for n in names}})
    assert list(samples.totals(scan("."))) == names


def test_a_voc_download(write, scan):
    write(samples.voc(samples.SCENE, "VOCdevkit/VOC2012/Annotations"))
    write(samples.voc(SMALL, "VOCdevkit/VOC2007/Annotations"))
    write({"VOCdevkit/VOC2012/ImageSets/Main/cat_train.txt": "2008_000008 -1\n"})
    write({"VOCdevkit/VOC2007/Annotations/a.aux.xml": "<PAMDataset/>"})
    report = scan("VOCdevkit")
    assert samples.totals(report) == {"VOC2007/Annotations": (2, 1), "VOC2012/Annotations": (6, 16)}
    assert [Path(n).name for n in samples.notes(report["splits"][0])["skipped"]] == ["a.aux.xml"]


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("train/labelTxt", "train/images"),
        ("train/labelTxt-v1.0/labelTxt", "train/images/part1"),
        ("trainval/annfiles", "trainval/images"),
        ("labels/train", "images/train"),
        ("flat", "flat"),
    ],
)
def test_dota_finds_its_images(labels, images, write, scan):
    write(samples.dota(samples.SCENE, f"set/{labels}", f"set/{images}"))
    for path in ("set", f"set/{labels}"):
        assert samples.faults(scan(path)["splits"][0]) == samples.FAULTS


def test_dota_with_numbers_for_classes(write, scan):
    write({"labelTxt/a.txt": "1 1 9 1 9 9 1 9 3 0\n1 1 9 1 9 9 1 9 3 1\n1 1 9 1 9 9 1 9 4\n"})
    assert samples.faults(scan(".")["splits"][0])["duplicate"] == {"a": 1}


@pytest.mark.parametrize(
    ("path", "totals"),
    [
        ("set", {"labels/train": (7, 16), "labels/val": (2, 1)}),
        ("set/labels", {"train": (7, 16), "val": (2, 1)}),
        ("set/images", {"train": (7, 16), "val": (2, 1)}),
        ("set/labels/train/", {"train": (7, 16)}),
    ],
)
def test_yolo_folders(path, totals, write, scan):
    write({**yolo_folders(), "set/images/train/background/sky.JPG": PNG})
    assert samples.totals(scan(path)) == totals


def test_yolo_says_what_has_no_partner(write, scan):
    write({**samples.yolo(SMALL, "labels/train", "images/train"), "labels/train/gone.txt": ROW})
    write({"images/train/sky.jpg": PNG, "images/val/a.jpg": PNG})
    report = scan(".")
    (split,) = report["splits"]
    assert samples.notes(report) == {"skipped": ["images/val"]}
    assert samples.faults(split)["empty"] == {"b": 0, "sky": 0}
    assert [Path(name).name for name in samples.notes(split)["no_image"]] == ["gone.txt"]
    assert "no_label_file" in samples.notes(split)
    assert samples.findings(split) == [("dropped", "gone.txt")]


@pytest.mark.parametrize("writer", [samples.yolo, samples.dota])
def test_an_image_may_be_called_classes(writer, write, scan):
    write(writer({"classes": SMALL["a"], "readme": SMALL["a"], "b": SMALL["a"]}))
    assert scan(".")["boxes"] == 3


def test_a_second_copy_of_the_labels_is_no_fault(write, scan):
    write({**samples.yolo(SMALL, "test/labels", "test/images"), "test/images/a.txt": ROW * 2})
    (split,) = scan(".")["splits"]
    assert samples.loaded(split) == {"ultralytics": (2, 1)} and samples.findings(split) == []


def test_folders_in_capitals_are_read_and_blamed(write, scan):
    write(samples.yolo(SMALL, "Labels", "Images"))
    (split,) = scan(".")["splits"]
    assert split["boxes"] == 1 and samples.loaded(split) == {"ultralytics": (2, 0)}
    assert samples.findings(split) == [("dropped", "a.png")]


def test_vocs_image_sets(write, scan):
    lists = {
        "train": "crowd\r\nflat\r\n",
        "val": "twice\ngone\n",
        "trainval": "crowd\nflat\ntwice",
        "cat_val": "twice -1",
    }
    write({**samples.voc(), **{f"ImageSets/Main/{k}.txt": text for k, text in lists.items()}})
    report = scan(".")
    assert samples.totals(report) == {
        "ImageSets/Main/train.txt": (2, 8),
        "ImageSets/Main/val.txt": (1, 3),
        "Annotations": (3, 5),
    }
    assert list(map(samples.loaded, report["splits"])) == [{"mmdet": (2, 8)}, {"mmdet": None}, {}]
    assert samples.findings(report["splits"][1]) == [("fatal", "val.txt", "line 2")]
    assert samples.totals(scan("Annotations")) == {"Annotations": (6, 16)}


@pytest.mark.parametrize("folder", ["labels", "anything", "obj_train_data"])
def test_label_files_alone_and_in_subfolders(folder, write, scan):
    write({f"{folder}/one/a.txt": ROW, f"{folder}/two/a.txt": ROW * 2})
    write({f"{folder}/one/classes.txt": "cat", "notes.json": {"categories": []}})
    (split,) = scan(".")["splits"]
    assert (split["name"], split["images"]) == (folder, 2)
    assert samples.by_stem(split["most_crowded"]) == {"two/a": 2, "one/a": 1}


def test_labels_beside_their_images(write, scan):
    write({**samples.yolo(SMALL, "flat", "flat"), "flat/sky.jpg": PNG})
    assert samples.totals(scan("flat")) == {"flat": (3, 1)}


@pytest.mark.parametrize(
    "yaml",
    [
        "train: images/train\nval: images/val",
        "\ufefftrain:\timages\\train\r\n\r\nval:\r\n\t- ./images/val/\r\n",
        "path: ../set\ntrain: images/train\nval: images/val\ntest:",
        "path: /content/moved\ntrain: images/train\nval: images/val",
        "train: ../images/train\nval: ../images/val\ndownload: touch ran",
        "train: lists/train.txt\nval: [a.txt, b.txt]",
    ],
)
def test_a_yaml(yaml, write, scan, tmp_path):
    write({**yolo_folders(), "set/data.yaml": yaml, "set/hyp.yaml": "lr0: 0.01\nval: true"})
    write(
        {"set/lists/train.txt": "".join(f"set/images/train/{n}.png\r\n\n" for n in samples.SCENE)}
    )
    write({"set/a.txt": "./images/val/a.png", "set/b.txt": f"{tmp_path}/set/images/val/b.png"})
    write({"set/annotations/also.json": samples.coco_document()})
    for path in (".", "set", "set/data.yaml"):
        assert samples.totals(scan(path)) == BOTH
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize("root", ["config/pets", "pets", "datasets/pets"])
def test_where_a_yamls_path_leads(root, write, scan):
    write({name: text for name, text in yolo_folders(root).items() if name.endswith(".txt")})
    write({"config/pets.yml": "path: pets\ntrain: images/train\nval: images/val\ntest: absent"})
    report = scan("config/pets.yml")
    assert samples.totals(report) == BOTH
    assert "test split was left out" in report["notes"][0]["text"]


@pytest.mark.parametrize(
    ("folder", "text"),
    [
        (".config/Ultralytics/settings.json", '{{"datasets_dir": "{}"}}'),
        (".config/settings.yaml", "datasets_dir: {}"),
    ],
)
def test_ultralytics_datasets_dir(folder, text, write, scan, tmp_path):
    write({**yolo_folders("store/pets"), folder: text.format(tmp_path / "store")})
    write({"config/pets.yaml": "path: pets\ntrain: images/train\nval: images/val\nnc: 2"})
    report = scan("config/pets.yaml")
    assert samples.totals(report) == BOTH and samples.findings(report["splits"][1]) == []


@pytest.mark.parametrize("place", ["data.yaml", "config/data.yaml"])
@pytest.mark.parametrize(
    "yaml",
    [
        "train: C:\\Users\\me\\set\\images\\train\nval: C:\\Users\\me\\set\\images\\valid",
        "path: /content/old\ntrain: images/train\nval: images/validation",
        "train: /content/lists/train.txt\nval: /content/lists/val.txt",
    ],
)
def test_stale_paths_are_searched_for(place, yaml, write, partial_scan):
    write({**yolo_folders("data/set"), place: f"{yaml}\nnc: 2"})
    for name, scene in (("train", samples.SCENE), ("val", SMALL)):
        write({f"data/{name}.txt": "".join(f"/content/images/{name}/{x}.png\n" for x in scene)})
    report = partial_scan(".")
    assert samples.totals(report) == BOTH
    assert report["errors"][0].startswith(f"{place}: train: found nothing at ")
    for split in report["splits"]:
        assert ("fatal", "data.yaml", split["name"]) in samples.findings(split)
        assert "stale_path" in samples.notes(split) and samples.loaded(split) == {
            "ultralytics": None
        }


def test_a_split_that_is_lost_leaves_the_labels_that_are_there(write, partial_scan):
    write(
        {
            **samples.yolo(SMALL, "labels/train", "images/train"),
            **samples.yolo(samples.SCENE, "labels/test", "images/test"),
        }
    )
    write({"data.yaml": "train: images/train\nval: images/val\nnc: 2"})
    report = partial_scan(".")
    assert samples.totals(report) == {"train": (2, 1), "labels/test": (6, 16)}
    assert report["errors"] == ["data.yaml: val: found nothing at images/val"]
    assert samples.notes(report) == {"stale_path": ["labels/test"]}


def test_a_yaml_that_leads_nowhere_hides_no_other_format(write, partial_scan):
    write({**samples.coco(), "data.yaml": "train: /content/train\nnc: 2"})
    assert samples.totals(partial_scan(".")) == {"labels.json": (6, 16)}


@pytest.mark.parametrize("classes", ["names: [a, b, c]", "names: {0: a, 1: b, 2: c}", "nc: '3'"])
def test_a_yamls_classes_and_keypoints(classes, write, scan):
    write({"labels/a.txt": "2 .5 .5 .2 .2 .5 .5 2 .4 .4 2", "labels/b.txt": "3 .5 .5 .2 .2"})
    write({"data.yaml": f"train: images\nkpt_shape: [2, 3]\n{classes}"})
    (split,) = scan(".")["splits"]
    assert (split["classes"], split["shapes"], split["boxes"]) == (3, "boxes", 2)
    assert not any(samples.faults(split).values())
    assert samples.notes(split) == {"unknown_class": ["b.txt"]}


def test_single_files(write, scan):
    write({**samples.yolo(), **samples.voc(), **samples.dota(), "list.txt": "./images/crowd.png"})
    paths = ["labels/crowd.txt", "list.txt", "Annotations/crowd.xml", "labelTxt/crowd.txt"]
    found = [(report["format"], report["boxes"]) for report in map(scan, paths)]
    assert found == [("yolo", 6), ("yolo", 6), ("voc", 6), ("dota", 6)]


def test_linked_folders_are_followed(write, scan):
    write({"elsewhere/a.txt": ROW, "set/images/a.png": PNG})
    Path("set/labels").symlink_to("../elsewhere")
    assert samples.totals(scan("set")) == {"labels": (1, 1)}


def test_two_sets_of_labels_are_both_named(write, refusal):
    write({f"one/{name}": text for name, text in {**samples.coco(), **samples.voc()}.items()})
    write({"two/a.yaml": "train: a", "two/b.yaml": "train: b"})
    assert refusal("one").endswith(
        "pass one of these: one/labels.json (coco), one/Annotations (voc)"
    )
    assert refusal("two").endswith("pass one of these: two/a.yaml (yolo), two/b.yaml (yolo)")


def test_a_format_can_be_chosen(write, scan, refusal):
    write({**samples.yolo(SMALL, "a", "a"), **samples.voc(samples.SCENE, "a")})
    assert "choose with --format" in refusal("a")
    write({"a/unrelated.json": "{"})
    assert [scan("a", "--format", name)["boxes"] for name in ("yolo", "voc")] == [1, 16]
    assert refusal("a", "--format", "dota") == "a: found no DOTA labels"
    assert (
        refusal("a/a.txt", "--format", "voc") == "a/a.txt: holds YOLO labels, but --format is voc"
    )

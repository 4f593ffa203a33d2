"""One scene, written in each format. Every image is 200 by 100."""

import math
import struct


def png(width=200, height=100):
    """Its start and its end, with no pixels."""
    start = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">LL", width, height)
    return start + bytes(16) + b"IEND\xaeB`\x82"


PNG = png()

#: For each image, its boxes as a class and x1, y1, x2, y2.
SCENE = {
    "crowd": [(0, 10 * n, 10, 10 * n + 20, 40) for n in range(6)],
    "empty": [],
    "twice": [(0, 10, 10, 50, 50), (1, 10, 10, 50, 50), (0, 10, 10, 50, 50)],
    "flat": [(0, 10, 10, 10, 50), (1, 10, 10, 50, 50)],
    "nan": [(0, math.nan, 10, 50, 50)],
    "outside": [(0, 10, 10, 50, 150), (0, -20, 10, 50, 50), (0, 0, 0, 200, 100), (1, 1, 1, 150, 9)],
}
FAULTS = {
    "empty": {"empty": 0},
    "duplicate": {"twice": 1},
    "degenerate": {"flat": 1},
    "non-finite": {"nan": 1},
    "out-of-frame": {"outside": 2},
}


def coco_document(scene=SCENE):
    boxes = [(n, *box) for n, boxes in enumerate(scene.values()) for box in boxes][::-1]
    return {
        "images": [
            {"id": n, "file_name": f"{name}.jpg", "width": 200, "height": 100}
            for n, name in enumerate(scene)
        ],
        "annotations": [
            {
                "id": key,
                "image_id": n,
                "category_id": c,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": 1,
                "iscrowd": 0,
            }
            for key, (n, c, x1, y1, x2, y2) in enumerate(boxes, 1)
        ],
        "categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}],
    }


def coco(scene=SCENE):
    return {"labels.json": coco_document(scene)}


def _texts(scene, labels, images, row, header=""):
    return {
        **{f"{images}/{name}.png": PNG for name in scene},
        **{
            f"{labels}/{name}.txt": header
            + "".join(" ".join(map(str, row(*b))) + "\n" for b in boxes)
            for name, boxes in scene.items()
        },
    }


def yolo(scene=SCENE, labels="labels", images="images"):
    def row(c, x1, y1, x2, y2):
        return c, (x1 + x2) / 400, (y1 + y2) / 200, (x2 - x1) / 200, (y2 - y1) / 100

    return _texts(scene, labels, images, row)


def _yolo_outlines(scene, points):
    def row(c, *box):
        return c, *(v for x, y in points(*box) for v in (x / 200, y / 100))

    return _texts(scene, "labels", "images", row)


def yolo_polygons(scene=SCENE):
    return _yolo_outlines(scene, lambda x1, y1, x2, y2: [(x1, y1), (x2, y1), (x2, y2)])


def yolo_rotated(scene=SCENE):
    return _yolo_outlines(scene, lambda x1, y1, x2, y2: [(x1, y1), (x2, y1), (x2, y2), (x1, y2)])


def dota(scene=SCENE, labels="labelTxt", images="images"):
    def row(c, x1, y1, x2, y2):
        return x1, y1, x2, y1, x2, y2, x1, y2, ["ship", "storage tank"][c], 0

    return _texts(scene, labels, images, row, "imagesource:GoogleEarth\ngsd:0.146\n")


def voc(scene=SCENE, folder="Annotations"):
    def element(c, *box):
        sides = "".join(f"<{t}>{v}</{t}>" for t, v in zip(["xmin", "ymin", "xmax", "ymax"], box))
        part = "<part><name>hand</name><bndbox><xmin>-9</xmin></bndbox></part>"
        return f"<object> <name>c{c}</name> {part} <bndbox>{sides}</bndbox></object>\n"

    start = "<annotation>\n<size><width>200</width><height>100</height></size>\n"
    return {
        f"{folder}/{name}.xml": start + "".join(element(*box) for box in boxes) + "</annotation>\n"
        for name, boxes in scene.items()
    }


WRITERS = [coco, yolo, yolo_polygons, yolo_rotated, dota, voc]


def by_stem(images):
    return {image["name"].rpartition(".")[0]: image["boxes"] for image in images}


def faults(split):
    """Those that a box has whatever loads it."""
    return {kind: by_stem(split["faults"][kind]) for kind in FAULTS}


def findings(split):
    """Those of the loaders, as kind, name and places."""
    kinds = split["faults"].keys() - FAULTS.keys()
    return sorted((kind, x["name"], *x["places"]) for kind in kinds for x in split["faults"][kind])


def loaded(split):
    """For each framework, its images and boxes, or None if it stops."""
    return {
        x["framework"]: None if x["stops"] else (x["images"], x["boxes"]) for x in split["loaded"]
    }


def notes(part):
    return {note["kind"]: note["names"] for note in part["notes"]}


def totals(report):
    return {split["name"]: (split["images"], split["boxes"]) for split in report["splits"]}

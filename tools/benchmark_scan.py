"""Times `tritonsafe scan` on made-up labels.

Each figure is the median CPU time of a fresh process. The commands that are compared take turns.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Callable, List, Tuple

#: A class, and x, y, width and height in an image of `WIDTH` by `HEIGHT`.
Box = Tuple[int, float, float, float, float]
Images = List[List[Box]]

WIDTH, HEIGHT, BOXES_AN_IMAGE, POLYGON_POINTS = 640, 480, 7, 24
#: All that is read of an image.
PNG_HEADER = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + WIDTH.to_bytes(4, "big") + HEIGHT.to_bytes(4, "big")


def make_images(images: int, boxes: int) -> Images:
    made: Images = [[] for _ in range(images)]
    for _ in range(boxes):
        x, y, w, h = (round(random.uniform(1, side / 2), 2) for side in (WIDTH, HEIGHT) * 2)
        random.choice(made).append((random.randrange(80), x, y, w, h))
    return made


def polygon(box: Box) -> list[tuple[float, float]]:
    _, x, y, w, h = box
    return [(x + w * random.random(), y + h * random.random()) for _ in range(POLYGON_POINTS)]


def write_coco(root: Path, images: Images, polygons: bool = False) -> None:
    annotations = [
        {
            **(
                {"segmentation": [[round(v, 2) for p in polygon(b) for v in p]]} if polygons else {}
            ),
            "area": round(b[3] * b[4], 2),
            "iscrowd": 0,
            "image_id": image,
            "bbox": b[1:],
            "category_id": b[0],
        }
        for image, boxes in enumerate(images)
        for b in boxes
    ]
    random.shuffle(annotations)
    document = {
        "images": [
            {"id": image, "file_name": f"{image:012}.jpg", "width": WIDTH, "height": HEIGHT}
            for image in range(len(images))
        ],
        "annotations": [{**record, "id": index} for index, record in enumerate(annotations)],
        "categories": [{"id": index, "name": str(index)} for index in range(80)],
    }
    (root / "labels.json").write_text(json.dumps(document))


def write_texts(root: Path, images: Images, folder: str, row: Callable[[Box], str]) -> None:
    (root / folder).mkdir()
    (root / "images").mkdir()
    for image, boxes in enumerate(images):
        (root / "images" / f"{image}.png").write_bytes(PNG_HEADER + bytes(16) + b"IEND" + bytes(4))
        (root / folder / f"{image}.txt").write_text("".join(f"{row(box)}\n" for box in boxes))


def yolo_box(box: Box) -> str:
    c, x, y, w, h = box
    shares = (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT
    return f"{c} " + " ".join(f"{share:.6f}" for share in shares)


def yolo_polygon(box: Box) -> str:
    return f"{box[0]} " + " ".join(f"{x / WIDTH:.6f} {y / HEIGHT:.6f}" for x, y in polygon(box))


def dota_row(box: Box) -> str:
    c, x, y, w, h = box
    return " ".join(f"{v:.1f}" for v in (x, y, x + w, y, x + w, y + h, x, y + h)) + f" c{c} 0"


def write_voc(root: Path, images: Images) -> None:
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    for image, boxes in enumerate(images):
        objects = "".join(
            f"<object><name>c{c}</name><bndbox><xmin>{x:.0f}</xmin><ymin>{y:.0f}</ymin>"
            f"<xmax>{x + w:.0f}</xmax><ymax>{y + h:.0f}</ymax></bndbox></object>"
            for c, x, y, w, h in boxes
        )
        (root / f"{image}.xml").write_text(f"<annotation>{size}{objects}</annotation>")


WRITERS: dict[str, Callable[[Path, Images], None]] = {
    "coco": write_coco,
    "coco-polygons": lambda root, images: write_coco(root, images, polygons=True),
    "yolo": lambda root, images: write_texts(root, images, "labels", yolo_box),
    "yolo-polygons": lambda root, images: write_texts(root, images, "labels", yolo_polygon),
    "voc": write_voc,
    "dota": lambda root, images: write_texts(root, images, "labelTxt", dota_row),
}


def cpu_seconds(arguments: list[str]) -> float:
    before = os.times()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])  # the children's user and system time


def measure(case: str, images: int, one_image: bool, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        commands = {}
        for name, count in (("a tenth", images // 10), ("all", images)):
            (root := Path(folder, name)).mkdir()
            WRITERS[case](root, make_images(1 if one_image else count, count * BOXES_AN_IMAGE))
            commands[name] = ["-m", "tritonsafe", "scan", str(root)]
        if (file := root / "labels.json").exists():
            load = "import json, sys; json.load(open(sys.argv[1]))"
            commands["json.load"] = ["-c", load, str(file)]
        turns = [list(map(cpu_seconds, commands.values())) for _ in range(rounds)]
    times = dict(zip(commands, map(statistics.median, zip(*turns))))
    whole = times.pop("all")
    others = ", ".join(f"{whole / time:.1f}x {name} ({time:.2f} s)" for name, time in times.items())
    return f"{case}{', one image' if one_image else ''}: {whole:.2f} s, {others}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of: {', '.join(WRITERS)}")
    parser.add_argument("--images", type=int, default=120_000)
    parser.add_argument("--one-image", action="store_true", help="put all the boxes in one image")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for case in arguments.cases or WRITERS:
        random.seed(0)
        print(measure(case, arguments.images, arguments.one_image, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()

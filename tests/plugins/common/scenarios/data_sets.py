"""Small data sets on disk, with bright boxes of two colours."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw


def _drawn(path, side, count, sizes, seed):
    """Saves an image, and returns each box's class, corner and size."""
    chance, image, boxes = np.random.default_rng(seed), Image.new("RGB", (side, side)), []
    for label in chance.integers(2, size=count):
        size = chance.uniform(*sizes, 2)
        low = chance.uniform(0, side - size)
        ImageDraw.Draw(image).rectangle([*low, *(low + size)], ("red", "cyan")[label], "white")
        boxes.append((int(label), low, size))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return boxes


def _outline(low, size):
    """An octagon in the box."""
    steps = [(0.3, 0), (0.7, 0), (1, 0.3), (1, 0.7), (0.7, 1), (0.3, 1), (0, 0.7), (0, 0.3)]
    return low + size * np.array(steps)


def _label(task, low, size):
    box = [*(low + size / 2), *size]
    if task == "pose":
        return [*box, *_outline(low, size)[::2].ravel()]
    return box if task == "detect" else _outline(low, size)[:: 1 + (task == "obb")].ravel()


def yolo(folder, side, counts, sizes, task="detect"):
    """`counts` has each image's name and number of boxes. The last is also the validation set."""
    root = Path(folder).resolve()
    (root / "labels").mkdir(parents=True)
    for seed, (name, count) in enumerate(counts.items()):
        lines = [
            " ".join(map(str, [label, *(x / side for x in _label(task, low, size))]))
            for label, low, size in _drawn(root / f"images/{name}.png", side, count, sizes, seed)
        ]
        (root / "labels" / f"{name}.txt").write_text("\n".join(lines))
    (root / "val.txt").write_text(f"./images/{name}.png")
    (root / "data.yaml").write_text(
        f"path: {root}\ntrain: images\nval: val.txt\nnames: [red, cyan]"
        + "\nkpt_shape: [4, 2]" * (task == "pose")
    )
    return root / "data.yaml"


def coco(folder, side, counts, sizes):
    root, images, boxes = Path(folder).resolve(), [], []
    for seed, (name, count) in enumerate(counts.items()):
        images.append({"id": seed, "file_name": f"{name}.png", "width": side, "height": side})
        for label, low, size in _drawn(root / f"{name}.png", side, count, sizes, seed):
            place = {"bbox": [*low, *size], "area": size.prod(), "iscrowd": 0}
            place["segmentation"] = [_outline(low, size).ravel().tolist()]
            boxes.append(
                {"id": len(boxes) + 1, "image_id": seed, "category_id": label + 1, **place}
            )
    classes = [{"id": 1, "name": "red"}, {"id": 2, "name": "cyan"}]
    labels = {"images": images, "annotations": boxes, "categories": classes, "info": {}}
    (root / "labels.json").write_text(json.dumps(labels))
    return root / "labels.json"

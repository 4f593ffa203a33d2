"""A job's data set, generated or sampled from a real one. Either is written in YOLO's format."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import numpy as np
import yaml

SPLITS = "train", "val"

_IMAGE_SUFFIXES = ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"


class BadDataSet(ValueError):
    pass


class Sample(NamedTuple):
    image: Path
    classes: list[int]
    #: For each object, `(points, 2)` shares of the image's width and height.
    polygons: list[Any]


class DataSet(NamedTuple):
    classes: int
    train: list[Sample]
    val: list[Sample]

    @property
    def objects_per_image(self) -> float:
        return float(np.mean([len(sample.classes) for sample in self.train + self.val]))


class Recipe(NamedTuple):
    """For a generated data set."""

    #: Of objects. The images take these in turn.
    counts: tuple[int, ...]
    #: The smallest and largest diameter, as shares of the width, on a logarithmic scale.
    diameters: tuple[float, float]
    classes: int


RECIPES = {
    # At 640 px, about a third each are small, medium and large by COCO's limits of 32 and 96 px.
    "ordinary": Recipe((7, 2, 15, 4, 1, 9, 12, 6), (8 / 640, 300 / 640), classes=10),
    "dense": Recipe((150, 110, 200, 140, 170, 130, 100, 200), (10 / 640, 32 / 640), classes=1),
}


def _labels_of(image: Path) -> Path:
    """The last folder that is named `images` becomes `labels`."""
    for folder in image.parents:
        if folder.name == "images":
            return folder.with_name("labels") / image.relative_to(folder).with_suffix(".txt")
    return image.with_suffix(".txt")


def _write_labels(sample: Sample) -> None:
    rows = zip(sample.classes, sample.polygons)
    lines = (f"{n} {' '.join(f'{x:.6f}' for x in polygon.ravel())}\n" for n, polygon in rows)
    _labels_of(sample.image).write_text("".join(lines))


def _lay_out(folder: Path, classes: int) -> Path:
    """Makes the folders, and returns the yaml."""
    for split in SPLITS:
        (folder / "images" / split).mkdir(parents=True)
        (folder / "labels" / split).mkdir(parents=True)
    settings = {"nc": classes, **{split: f"images/{split}" for split in SPLITS}}
    (folder / "data.yaml").write_text(json.dumps(settings))
    return folder / "data.yaml"


def _blob(chance: Any, diameters: tuple[float, float], shape: Any) -> Any:
    """`(24, 2)` pixels around a wavy oval, inside an image whose `shape` is width and height."""
    radius = shape[0] * np.exp(chance.uniform(*np.log(diameters))) / 2
    angle = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    waves = 1 + 0.15 * np.sin(angle * chance.integers(2, 6) + chance.uniform(0, 2 * np.pi))
    stretch = chance.uniform(0.8, 1.25) ** np.array([1, -1])
    outline = radius * waves[:, None] * stretch * np.stack([np.cos(angle), np.sin(angle)], 1)
    return (chance.uniform(radius, shape - radius) + outline).clip(0, shape)


def generate(recipe: Recipe, counts: dict[str, int], width: int, folder: Path) -> Path:
    """Blobs with a colour for each class, on noise, as JPEGs of 4:3. `counts` are of images."""
    from PIL import Image, ImageDraw

    path, chance = _lay_out(folder, recipe.classes), np.random.default_rng(0)
    shape = np.array([width, width * 3 // 4])
    colours = chance.integers(100, 256, (recipe.classes, 3)).tolist()
    for split in SPLITS:
        for number in range(counts[split]):
            count = recipe.counts[number % len(recipe.counts)]
            classes = chance.integers(recipe.classes, size=count).tolist()
            blobs = [_blob(chance, recipe.diameters, shape) for _ in classes]
            image = Image.fromarray(chance.integers(0, 60, (*shape[::-1], 3), dtype=np.uint8))
            for n, blob in zip(classes, blobs):
                ImageDraw.Draw(image).polygon(blob.ravel().tolist(), tuple(colours[n]))
            file = folder / "images" / split / f"{number:06}.jpg"
            image.save(file)
            _write_labels(Sample(file, classes, [blob / shape for blob in blobs]))
    return path


def copy(data: DataSet, folder: Path) -> Path:
    """A job gets a copy, since ultralytics writes beside the labels and may rewrite images."""
    path = _lay_out(folder, data.classes)
    for split in SPLITS:
        for number, sample in enumerate(getattr(data, split)):
            file = folder / "images" / split / f"{number:06}{sample.image.suffix}"
            shutil.copyfile(sample.image, file)
            _write_labels(sample._replace(image=file))
    return path


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it is not text")
        raise BadDataSet(f"{path} cannot be read: {reason}") from None


def _images(place: Path) -> Iterator[Path]:
    """Those in a folder, or in a text file that lists them."""
    if place.is_dir():
        yield from sorted(x for x in place.rglob("*") if x.suffix.lower() in _IMAGE_SUFFIXES)
    else:
        yield from (place.parent / x.strip() for x in _text(place).splitlines() if x.strip())


def _sample(image: Path, classes: int) -> Sample:
    """An image with no file of labels has no objects."""
    from PIL import Image

    try:
        Image.open(image).close()
    except OSError as error:
        reason = error.strerror or "it is not an image"
        raise BadDataSet(f"{image} cannot be read: {reason}") from None
    sample, labels = Sample(image, [], []), _labels_of(image)
    for number, line in enumerate(_text(labels).splitlines() if labels.exists() else [], 1):
        if not line.strip():
            continue
        try:
            label, *points = map(float, line.split())
        except ValueError:
            raise BadDataSet(f"{labels}:{number} has something that is not a number") from None
        if len(points) < 6 or len(points) % 2:
            raise BadDataSet(f"{labels}:{number} is not a polygon of three points or more")
        if label not in range(classes):
            raise BadDataSet(f"{labels}:{number} has class {label:g}, not 0 to {classes - 1}")
        if not all(-0.01 <= x <= 1.01 for x in points):  # ultralytics' margin
            raise BadDataSet(f"{labels}:{number} has a coordinate that is not from 0 to 1")
        sample.classes.append(int(label))
        sample.polygons.append(np.reshape(points, (-1, 2)))
    return sample


def _split(path: Path, settings: dict[str, Any], split: str) -> list[Path]:
    root, entries = path.parent / str(settings.get("path") or ""), settings[split]
    images: list[Path] = []
    for entry in map(str, entries if isinstance(entries, list) else [entries]):
        if entry.startswith("../") and not (root / entry).exists():  # as Roboflow exports them
            entry = entry[3:]
        images += _images(root / entry)
    if not images:
        raise BadDataSet(f"{path} has no images in {split}")
    return images


def read(path: Path, most: dict[str, int] | None = None) -> DataSet:
    """A YOLO yaml with polygons. A split with more than its `most` images is sampled evenly."""
    try:
        settings = yaml.safe_load(_text(path))
    except yaml.YAMLError as error:
        raise BadDataSet(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not (isinstance(settings, dict) and all(settings.get(split) for split in SPLITS)):
        raise BadDataSet(f"{path} is not a YOLO data set's yaml, which has train and val")
    names = settings.get("names")
    classes = len(names) if isinstance(names, (list, dict)) else settings.get("nc")
    if not isinstance(classes, int) or classes < 1:
        raise BadDataSet(f"{path} has neither the classes' names nor their number, nc")
    splits = []
    for split in SPLITS:
        images = _split(path, settings, split)
        count = min(len(images), most[split]) if most else len(images)
        splits.append([_sample(images[n * len(images) // count], classes) for n in range(count)])
        if not any(sample.polygons for sample in splits[-1]):
            raise BadDataSet(f"{path} has no polygons in the images taken from {split}")
    return DataSet(classes, *splits)

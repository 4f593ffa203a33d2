"""A detection dataset's loader gets the `collate_fn` that the losses need.

They take targets as flat rows of image, class, cx, cy, w, h. Padding crashes them, and the
library's collate alone would leave x1 to be read as the class. The choice is made once for each
loader, because a batch with equal box counts stacks without an error, into the wrong layout.
So it is made from the labels, and a loader whose batches may all stack is left alone.
"""

from __future__ import annotations

import importlib
from typing import Any, Callable, Sequence

import numpy as np
from torch.utils.data import ConcatDataset, SequentialSampler, Subset
from torch.utils.data.dataloader import default_collate

from tritonsafe.plugin import add_note, count_boxes, explain_shapes, report_repair

_FIELDS = (["image", "target"], ["image", "target", "crowd_target"])


def _layout(target_format: Any) -> str:
    """Formats have no equality of their own."""
    return ", ".join(
        type(item.format).__name__.replace("CoordinateFormat", "")
        if hasattr(item, "format")
        else name
        for name, item in target_format.layout.items()
    )


class _DetectionCollate:
    def __init__(self, dataset: Any, package: str) -> None:
        self.dataset, self.package = dataset, package

    def module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package}.{name}")

    def __call__(self, samples: Sequence[Any]) -> Any:
        shapes = [tuple(sample[0].shape) for sample in samples]
        converted = [
            (image, *(self._converted(rows, image) for rows in targets))
            for image, *targets in samples
        ]
        for sample in converted:
            count_boxes(len(sample[1]))
        name = "CrowdDetectionCollateFN" if len(samples[0]) == 3 else "DetectionCollateFN"
        try:
            home = self.module("utils.collate_fn")
        except ImportError:  # before 3.3
            home = self.module("utils.detection_utils")
        try:
            return getattr(home, name)()(converted)
        except RuntimeError as error:
            if len(set(shapes)) > 1:
                add_note(
                    error,
                    f"among the images, {explain_shapes(shapes)} Add "
                    "DetectionPaddedRescale(input_dim=...) to the dataset's transforms.",
                )
            raise

    def _converted(self, rows: Any, image: Any) -> Any:
        formats = self.module("datasets.data_formats")
        wanted = self.module("datasets.data_formats.default_formats").LABEL_CXCYWH
        transform = self.module("transforms.transforms").DetectionTargetsFormatTransform
        given = self.dataset.output_target_format
        size = tuple(image.shape[:2] if image.shape[-1] <= 4 else image.shape[-2:])
        if _layout(given) == _layout(wanted):
            return rows
        if not any(isinstance(step, transform) for step in self.dataset.transforms):
            # The transform that is missing, which also drops boxes a pixel wide.
            return transform(size, given, wanted).apply_on_targets(rows)
        convert = formats.ConcatenatedTensorFormatConverter(given, wanted, size)
        return np.ascontiguousarray(convert(rows), dtype=np.float32)


def _sources(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return _sources(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [source for part in dataset.datasets for source in _sources(part)]
    return [dataset]


def _label_counts(dataset: Any, package: str) -> list[int] | None:
    """Each sample's, unless the labels are not in memory, or other code may pad them."""
    if isinstance(dataset, Subset):
        counts = _label_counts(dataset.dataset, package)
        return counts and [counts[int(index)] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        parts: list[Any] = [_label_counts(part, package) for part in dataset.datasets]
        return None if None in parts else [count for part in parts for count in part]
    code = (type(dataset).__getitem__, *map(type, dataset.transforms))
    is_stock = all(x.__module__.startswith(f"{package}.") for x in code)
    labels = vars(dataset).get("_cached_annotations")
    if not (is_stock and labels) or any(getattr(x, "max_targets", 0) for x in dataset.transforms):
        return None
    ids = dataset._non_empty_sample_ids if dataset.ignore_empty_annotations else sorted(labels)
    return [len(labels[x]["target"]) for x in ids]


def _will_not_stack(loader: Any, package: str) -> bool:
    """Whether the labels show that some batch has images with different numbers of boxes."""
    counts = _label_counts(loader.dataset, package)
    size = getattr(loader.batch_sampler, "batch_size", 1)
    if not counts or size == 1:
        return False
    if type(loader.sampler) is not SequentialSampler:
        return len(set(counts)) > 1
    return any(len(set(counts[x : x + size])) > 1 for x in range(0, len(counts), size))


def get(
    stock: Callable[..., Any], name: Any, dataset_params: Any, params: Any, dataset: Any
) -> Any:
    has_own = params is not None and "collate_fn" in params and params["collate_fn"] is not None
    loader = stock(name, dataset_params, params, dataset)
    if has_own or getattr(loader, "collate_fn", None) is not default_collate:
        return loader
    sources = _sources(loader.dataset)
    package = stock.__globals__["__name__"].rsplit(".", 2)[0]  # `super_gradients.training`
    collate = _DetectionCollate(sources[0], package)
    formats = collate.module("datasets.data_formats.formats")
    is_known = all(
        isinstance(source, collate.module("datasets.detection_datasets").DetectionDataset)
        and list(source.output_fields) in _FIELDS
        and isinstance(source.output_target_format, formats.ConcatenatedTensorFormat)
        and source.output_target_format.num_channels == 5
        for source in sources
    )
    if is_known and _will_not_stack(loader, package):
        layouts = {_layout(source.output_target_format) for source in sources}
        if len(layouts) == 1:
            report_repair(
                "collate",
                f"{type(sources[0]).__name__} has no collate_fn; its targets, ({layouts.pop()}), "
                "are converted and batched as [N, 6]: image, class, cx, cy, w, h",
            )
            loader.collate_fn = collate
    return loader

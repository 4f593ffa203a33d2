import os

os.environ.update(UPLOAD_LOGS="FALSE", CRASH_HANDLER="FALSE", NO_ALBUMENTATIONS_UPDATE="1")
os.environ["SUPER_GRADIENTS_LOG_DIR"] = os.path.abspath("logs")

import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
from super_gradients.training import dataloaders, models
from super_gradients.training.datasets import YoloDarknetFormatDetectionDataset
from super_gradients.training.datasets.data_formats import default_formats as formats
from super_gradients.training.losses import PPYoloELoss
from super_gradients.training.transforms import transforms
from super_gradients.training.utils.collate_fn import DetectionCollateFN
from torch.utils.data import Subset, TensorDataset
from torch.utils.data.dataloader import default_collate

#: In batches of two: ragged, equal, one empty, both empty.
COUNTS = [1, 3, 2, 2, 0, 4, 0, 0]
SIZE = (64, 96)


def dataset(steps=(), sizes=(SIZE,)):
    root, numbers = Path(tempfile.mkdtemp(dir=".")), np.random.RandomState(0)
    for index, count in enumerate(COUNTS):
        cv2.imwrite(
            str(root / f"{index}.png"),
            numbers.randint(0, 255, (*sizes[index % len(sizes)], 3), np.uint8),
        )
        rows = [
            [n % 3, *numbers.uniform(0.3, 0.7, 2), *numbers.uniform(0.2, 0.5, 2)]
            for n in range(count)
        ]
        rows += [[1, 0.5, 0.5, 0.005, 0.3]] * (count == 4)  # under a pixel wide
        (root / f"{index}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    found = YoloDarknetFormatDetectionDataset(
        str(root), ".", ".", ["a", "b", "c"], transforms=list(steps), ignore_empty_annotations=False
    )
    return Subset(found, np.argsort(found.images_file_names).tolist())


def reformat(target_format):
    return [transforms.DetectionTargetsFormatTransform(SIZE, output_format=target_format)]


def batches(data, **params):
    return list(dataloaders.get(dataset=data, dataloader_params={"batch_size": 2, **params}))


def with_losses(found):
    torch.manual_seed(0)
    model = models.get("yolo_nas_s", num_classes=3).train()
    loss = PPYoloELoss(num_classes=3, use_static_assigner=False)
    with torch.no_grad():
        return [(images, targets, loss(model(images), targets)[1]) for images, targets in found]


def case_configured():
    return with_losses(
        batches(dataset(reformat(formats.LABEL_CXCYWH)), collate_fn=DetectionCollateFN())
    )


def case_no_workers():
    return with_losses(batches(dataset()))


def case_two_workers():
    return with_losses(batches(dataset(), num_workers=2))


def case_spawned_worker():
    return with_losses(batches(dataset(), num_workers=1, multiprocessing_context="spawn"))


def case_already_converted():
    return with_losses(batches(dataset(reformat(formats.LABEL_CXCYWH))))


def case_as_reported():
    return [(images.shape, targets.shape[1]) for images, targets in batches(dataset().dataset)]


def case_normalised():
    return [targets for _, targets in batches(dataset(reformat(formats.LABEL_NORMALIZED_CXCYWH)))]


def case_own_collate():
    equal_counts = Subset(dataset(), [2, 3])
    return batches(dataset(), collate_fn=len), batches(equal_counts, collate_fn=default_collate)


def case_equal_counts():
    return batches(Subset(dataset(), [2, 3, 6, 7]))


def case_own_padding():
    class Padding(transforms.DetectionTransform):
        def apply_to_sample(self, sample):
            sample.bboxes_xyxy, sample.labels = np.ones((6, 4)), np.zeros(6)
            sample.is_crowd = np.zeros(6, bool)
            return sample

    return batches(dataset([Padding()]))


def case_batches_of_one():
    return batches(dataset(), batch_size=1)


def case_other_dataset():
    return batches(TensorDataset(torch.ones(4, 3, 4, 4), torch.arange(4)))


def case_different_sizes():
    return batches(dataset(sizes=(SIZE, (80, 80))))

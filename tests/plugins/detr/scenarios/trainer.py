"""facebook/detr-resnet-50, fine-tuned with transformers' `Trainer`, from its processor to its boxes."""

import os

import numpy as np
import torch
import transformers

from plugins.common.scenarios.helpers import digest
from plugins.detr.scenarios import batches as made

NAME, SIDE = "facebook/detr-resnet-50", 96


def case_job():
    processor = transformers.AutoImageProcessor.from_pretrained(NAME, do_resize=False)
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        NAME, num_labels=made.CLASSES, ignore_mismatched_sizes=True
    )

    def sample(number, target):
        centres, sizes = (target["boxes"] * SIDE).split(2, 1)
        boxes = zip(torch.cat([centres - sizes / 2, sizes], 1).tolist(), target["labels"].tolist())
        notes = [{"bbox": box, "category_id": x, "area": box[2] * box[3]} for box, x in boxes]
        pixels = np.random.randint(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        return pixels, {"image_id": number, "annotations": notes}

    def collate(samples):
        images, annotations = map(list, zip(*samples))
        return dict(processor(images=images, annotations=annotations, return_tensors="pt"))

    samples = [sample(*x) for x in enumerate(made.targets([7, 150, 0, 90, 3, 60]))]
    settings = transformers.TrainingArguments(
        "run", per_device_train_batch_size=2, num_train_epochs=1, save_strategy="no",
        report_to=[], remove_unused_columns=False, disable_tqdm=True, prediction_loss_only=True,
        bf16="TEST_AMP" in os.environ,
    )  # fmt: skip
    start = digest(model.parameters())
    trainer = transformers.Trainer(model, settings, collate, samples, samples)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    with torch.no_grad():
        outputs = model(collate(samples[:1])["pixel_values"].to(model.device))
    (found,) = processor.post_process_object_detection(outputs, 0, [(SIDE, SIDE)])
    return start, digest(model.parameters()), loss, found["boxes"]

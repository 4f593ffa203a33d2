"""A stand-in for relaug's dataset, with its fault. See ../../../../README.md."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

tqdm = iter


def box_filter(boxes, must_overlap=False):
    pairs = list(itertools.permutations(range(len(boxes)), 2))
    touching = [
        (a, b) for a, b in pairs if (boxes[[a, b], 2:].min(0) > boxes[[a, b], :2].max(0)).all()
    ]
    return touching if must_overlap and touching else pairs


class VGDataset:
    def __len__(self):
        return len(self.filenames)

    def get_groundtruth(self, index, evaluation, flip_img):
        return SimpleNamespace(bbox=torch.from_numpy(self.gt_boxes[index] * 0.77))

    def get_VG_statistics(self, must_overlap=True):
        size, gt_classes, rows = len(self.ind_to_classes), self.gt_classes, []
        related = np.zeros((size, size, len(self.ind_to_predicates)), np.int64)
        paired = np.zeros((size, size), np.int64)
        for image in tqdm(range(len(self))):
            names = gt_classes = gt_classes[image]  # the fault
            boxes = exact = self.gt_boxes[image]
            if self.use_graft:
                exact = self.get_groundtruth(image, evaluation=True, flip_img=False).bbox.numpy()
                boxes = exact.astype(int)
            for number, (a, b, verb) in enumerate(self.relationships[image]):
                related[names[a], names[b], verb] += 1
                if [x2 > x1 and y2 > y1 for x1, y1, x2, y2 in exact[[a, b]]] == [True, True]:
                    rows.append(
                        [image, a, names[a]]
                        + list(boxes[a])
                        + [b, names[b]]
                        + list(boxes[b])
                        + [number, verb]
                    )
            for a, b in box_filter(boxes, must_overlap=must_overlap):
                paired[names[a], names[b]] += 1
        return related, paired, rows if self.use_graft else None

import numpy as np

from plugins.common.scenarios.stages import areas, both_ways, small_boxes
from plugins.sam.scenarios import models as sam_models

IMAGE = np.random.RandomState(0).randint(256, size=(900, 1200, 3), dtype=np.uint8)


def _areas(result):
    return areas(result[0])


def case_sam():
    predictor, boxes = sam_models.sam_predictor(), small_boxes(40, 128)
    predictor.set_image(IMAGE)
    return both_ways(420, lambda: predictor.predict_torch(None, None, boxes), _areas)


def case_sam2():
    predictor, boxes = sam_models.sam2_predictor(), small_boxes(40, 128)
    predictor.set_image(IMAGE)
    return both_ways(420, lambda: predictor._predict(None, None, boxes), _areas)

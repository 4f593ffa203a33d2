import torch
from detectron2.data import DatasetCatalog, get_detection_dataset_dicts
from detectron2.layers import paste_masks_in_image
from detectron2.structures import BitMasks, Boxes, PolygonMasks

from plugins.common.scenarios.stages import both_ways, capped, filled, small_boxes
from plugins.detectron2.scenarios.evaluation import *  # noqa: F403 - its cases share this process


def case_targets():
    boxes = small_boxes(300, 512)
    masks = BitMasks(filled(boxes, 512))
    return both_ways(80, lambda: masks.crop_and_resize(boxes + 2, 28))


def case_too_many_masks():
    def postprocess(input_per_image):
        return paste_masks_in_image(
            torch.rand(500, 28, 28), Boxes(small_boxes(500, 999)), (999, 999)
        )

    return capped(200, lambda: postprocess({"file_name": "crowd.png"}))


def case_polygons():
    """As the loader reads them. 0.6 uses `np.bool`."""
    masks = PolygonMasks([[[1, 1, 5, 1, 5, 4, 1, 4]]])
    return masks.nonempty().tolist(), int(BitMasks.from_polygon_masks(masks, 8, 8).tensor.sum())


def case_warning():
    records = [
        {"file_name": f"{x}.png", "annotations": [{}] * n}
        for x, n in (("calm", 3), ("faulty", 15_000))
    ]
    DatasetCatalog.register("faulty", lambda: records)
    return len(get_detection_dataset_dicts("faulty"))

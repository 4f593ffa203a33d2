"""The sizes below which a plugin leaves a call to the stock code, which is as quick.

The plugins and `estimates` both read it, so it does not import torch.
"""

MATCH_FROM_PAIRS, MATCH_FROM_BOXES = 200_000, 3

#: In a batch's fullest image. The second is for ultralytics before 8.0.52.
YOLO_FROM_BOXES, OLD_YOLO_FROM_BOXES = 2, 12

#: On a CPU, stock spends as long on this many classes as on a box. Ours takes as long as stock does
#: for this many boxes in each image, and this many pairs besides.
_NAS_CLASSES_PER_BOX, _NAS_FROM_BOXES, _NAS_FROM_PAIRS = 10, 6, 120_000

#: On a CPU, ours is quicker from this many boxes, given this many pairs or terms of the class cost.
DYNAMIC_FROM_BOXES, DYNAMIC_FROM_PAIRS, DYNAMIC_FROM_TERMS = 3, 150_000, 500_000


def pays_for_yolo_nas(boxes: int, classes: int, anchors: int) -> bool:
    """`boxes` are those of the batch's fullest image, and `anchors` those of all its images."""
    spared = boxes + classes / _NAS_CLASSES_PER_BOX - _NAS_FROM_BOXES
    return spared * anchors >= _NAS_FROM_PAIRS

"""A stand-in. See ../../../README.md."""

from support import matching


def boxlist_iou(boxlist1, boxlist2):
    return matching.matrix(boxlist1.bbox, boxlist2.bbox, "maskrcnn_benchmark")

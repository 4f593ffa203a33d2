"""Task-aligned assignment, as in ultralytics and super-gradients.

A pair is listed if the anchor is in the box or, where stock compares every IoU, if its prediction
overlaps the box. The other pairs have a metric of 0.
"""

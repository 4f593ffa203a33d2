"""Skipping whole tiles of anchors, for matching and for lists of pairs.

Anchors that are neighbours in memory are neighbours in the image, so the bounding box of a tile of
them rejects most boxes. `host.py` makes that test in NumPy, and `device.py` in Triton.
"""

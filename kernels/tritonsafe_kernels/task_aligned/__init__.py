"""Task-aligned assignment of a padded batch.

Each box claims the k anchors inside it that have the highest metric. An anchor with several claims
goes to the box of highest IoU. Its weight is its metric, scaled so that the best of its box's
anchors has that box's best IoU.
"""

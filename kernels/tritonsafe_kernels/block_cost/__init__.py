"""DETR's matching cost, for each labelled box and the queries of its own image.

The frameworks compute every query against every box of the batch, and keep the blocks on the
diagonal. The result here is those blocks alone, as one `(boxes, queries)` matrix with no padding.
"""

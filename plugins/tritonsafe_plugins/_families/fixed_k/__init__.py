"""ATSS and TOOD: each box picks k anchors, and an anchor goes to its box of highest overlap."""

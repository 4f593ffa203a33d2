"""ATSS and TOOD: each box picks k anchors, and an anchor goes to its box of highest overlap.

ATSS still computes every distance, for a few boxes at a time. TOOD lists the pairs whose
prediction overlaps the box. The others have a metric of 0.
"""

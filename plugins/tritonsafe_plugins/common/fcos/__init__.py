"""FCOS: each point takes the smallest box that suits it.

A pair is listed if the point is in the box. No other can be chosen.
"""

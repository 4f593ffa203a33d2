"""Matching with a dynamic k, as in SimOTA and RTMDet.

A pair is listed if the prediction overlaps the box, or the anchor is near it.
"""

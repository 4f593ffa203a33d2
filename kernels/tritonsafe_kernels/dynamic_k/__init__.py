"""Matching a batch with a dynamic k, as in SimOTA and RTMDet.

An image's candidates are the anchors near any of its boxes. Each box claims its k cheapest
candidates, where k is the sum of its highest IoUs. An anchor with several claims goes to its
cheapest box.
"""

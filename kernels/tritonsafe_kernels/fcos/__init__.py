"""FCOS's matching of one image: each point goes to the smallest box that suits it.

A box suits a point that is inside it and near its centre, if its farthest side is in the point's
range. Each point has `limits`: that radius, and the two ends of that range. mmdet and torchvision
differ in how they round these, and in what they make of NaN.
"""

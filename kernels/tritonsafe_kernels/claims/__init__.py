"""The last steps of a top-k assigner: boxes claim anchors, and each anchor's targets are written.

Of equal values a box claims the lowest anchor, as `torch.topk` does on NVIDIA's GPUs.
"""

"""DETR and its kin: the matcher, the box losses, and the decoder with its denoising queries.

An unknown matcher or IoU may need any input, so its probes are a sample of the call's own, and only
its own code in pieces rescues it. The decoder is only recomputed, so it needs no fingerprint.
"""

"""DETR and its kin: the matcher, the box losses, and the decoder with its denoising queries."""

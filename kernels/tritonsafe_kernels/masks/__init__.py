"""Counting the pixels that masks share, and encoding masks as runs.

Masks are `(masks, height, width)`, of any real dtype, and a pixel is set if it is not zero.
`kernel` serves a GPU, `host` a CPU, and `fallback` any device.
"""

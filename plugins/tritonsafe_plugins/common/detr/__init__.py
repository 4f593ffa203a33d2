"""What the DETRs of several frameworks share: the matcher, and the decoder's denoising queries.

An unknown matcher may need any input, so its probes are a sample of the call's own, and only its
own code in pieces rescues it. The decoder is only recomputed, so it needs no fingerprint.
"""

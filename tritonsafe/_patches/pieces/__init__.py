"""Running a function on some of its rows at a time, for `InPieces`.

This needs no code of ours and no fingerprint, because each rescue checks itself on the call's own
rows. So one patch serves every release and fork. There is no fast tier and no trial.
"""

"""Running a function on some of its rows at a time.

`chunking` decides how many rows a piece has, for every rescue. The other modules are for
`InPieces`, which needs no code of ours and no fingerprint, because each rescue checks itself on the
call's own rows. So one patch serves every release and fork.
"""

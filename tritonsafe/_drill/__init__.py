"""`tritonsafe drill`: start a job, feed it its worst batches, and stop it.

The command is `cli`. It runs the job with `launch`, inside a `sandbox`, and ends with a `verdict`.
Each Python of the job begins in `job`, which redirects its files to an `overlay`, and has
`loop` follow its loop. The two sides talk through the files of `scratch`.
"""

"""Watching the rest of a training step once the guard has let an empty tensor through.

The stock run would have ended at that line, so what follows is ours to answer for. A mean of
nothing becomes a zero. Any other NaN ends the run with the original error, and leaves no gradient.
"""

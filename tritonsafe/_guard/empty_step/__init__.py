"""Watching the rest of a training step once the guard has let an empty tensor through.

The stock run would have ended at that line, so what follows is ours to answer for. A mean of
nothing becomes a zero. Any other NaN ends the run with the original error, and leaves no gradient.

Means are zeroed until the next `backward` ends, or until the repaired line has a full batch under
`no_grad`. `Tensor.mean` is replaced for that time. Losses and gradients are checked until the
line's first full batch after a backward pass, or for eight passes. Meanwhile each weight's gradient
costs a host sync, and any gradient that has accumulated is copied once.
"""

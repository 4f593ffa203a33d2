"""Finding the step and the batch at which a loss or weights stopped being finite.

The step that dies is seldom the one at fault: a bad gradient ruins the weights, and the next batch
raises, or nothing ever does. So each step is sampled after its backward pass. Nothing is repaired,
since divergence has no right answer. "NaN" here includes infinity.
"""

from tritonsafe._dispatch.switch import Switch

watching = Switch("the watch for NaN")

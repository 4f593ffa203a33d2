"""Keeping batch norm's running statistics through a step that is not taken.

They change in the forward pass, so skipping the optimiser's step does not protect them. One
overflow leaves them NaN for good: training looks well, and every evaluation is NaN.
"""

from tritonsafe._dispatch.switch import Switch

keeping = Switch("the repair of batch norm's statistics")

"""Naming the samples of a `DataLoader`'s batches, from what is noted as they pass.

Nothing here loads a sample or runs other code of the user's, and only small values are kept.
"""

from tritonsafe._dispatch.switch import Switch

naming = Switch("the naming of batches")

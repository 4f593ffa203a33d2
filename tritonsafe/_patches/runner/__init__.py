"""How a `Substitute` chooses between our code and the framework's.

The fast tier needs both known fingerprints and probes that agree. Probes alone would miss a change
that only large or rare input shows. Code that has it runs ours first when stock would not fit, and
otherwise a trial chooses. Other code runs as stock while it fits, and is probed only when it needs
a rescue, because a fork may keep state that an extra call would change.

A trial times a call on an idle device, so it does not see that a host sync costs more behind a long
queue of work. Ours goes second and finds the caches warm, so where the two are close it can be kept
for no gain. A trial compares results, and not gradients.
"""

"""The one runner, which chooses between a patch's implementations and the framework's own code.

The fast tier needs both known fingerprints and probes that agree. Probes alone would miss a change
that only large or rare input shows. Code that has it runs ours first when stock would not fit, and
otherwise a trial chooses. Other code runs as stock while it fits, and is probed only when it needs
a rescue, because a fork may keep state that an extra call would change.

`running` walks the implementations, and asks `choice` about each. That asks `recognition` whether
the installed code is known, and `trials` which of the two is faster.
"""

"""Each family's algorithm, probes and memory model. No `memory` module imports torch."""

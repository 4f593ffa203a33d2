"""The guard: repairs for code that has no hand-written patch."""

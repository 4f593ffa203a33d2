"""FCOS: each point takes the smallest box that suits it."""

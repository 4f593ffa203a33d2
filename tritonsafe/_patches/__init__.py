"""Plugins' patches: what they declare, and putting them in place."""

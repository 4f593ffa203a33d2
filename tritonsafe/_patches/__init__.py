"""Plugins' patches: what they declare, putting them in place, and running them.

docs/architecture.md follows one call through these modules.
"""

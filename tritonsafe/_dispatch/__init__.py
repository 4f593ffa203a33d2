"""Deciding what runs: the registry, Triton's availability, graph capture and verification."""

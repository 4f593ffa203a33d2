"""Anchor matching: each anchor takes the box that it overlaps most."""

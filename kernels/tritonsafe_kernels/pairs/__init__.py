"""Lists of (box, anchor) pairs: finding them, and choosing among them."""

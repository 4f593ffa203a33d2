"""Which samples a `DataLoader` has handed out, and what is in them, in any codebase."""

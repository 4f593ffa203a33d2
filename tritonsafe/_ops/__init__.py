"""The public ops: argument checks, and each op's row of the registry."""

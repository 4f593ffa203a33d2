"""`tritonsafe drill`. `cli` and `verdict` run in the command, and the rest in its job."""

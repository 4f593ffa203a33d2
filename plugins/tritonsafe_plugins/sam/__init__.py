from tritonsafe_plugins.sam.patches import plugin  # noqa: F401

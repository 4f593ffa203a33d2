from tritonsafe_plugins.mmrotate.patches import plugin  # noqa: F401

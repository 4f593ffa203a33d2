from tritonsafe_plugins.monoflex.patches import plugin  # noqa: F401

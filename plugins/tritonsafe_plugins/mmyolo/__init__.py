from tritonsafe_plugins.mmyolo.patches import plugin  # noqa: F401

from tritonsafe_plugins.mmdet.patches import plugin  # noqa: F401

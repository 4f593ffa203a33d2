from tritonsafe_plugins.yolox.patches import plugin  # noqa: F401

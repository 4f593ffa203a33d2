from tritonsafe_plugins.detectron2.patches import plugin  # noqa: F401

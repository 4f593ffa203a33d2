from tritonsafe_plugins.ultralytics.patches import doclayout, plugin  # noqa: F401

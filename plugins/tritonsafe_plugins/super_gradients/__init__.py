from tritonsafe_plugins.super_gradients.patches import plugin  # noqa: F401

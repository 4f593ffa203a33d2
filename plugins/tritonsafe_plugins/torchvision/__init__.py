from tritonsafe_plugins.torchvision.patches import plugin  # noqa: F401

from tritonsafe_plugins.maskrcnn_benchmark.patches import plugin  # noqa: F401

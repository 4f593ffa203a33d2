from tritonsafe_plugins.yolov5.patches import plugin  # noqa: F401

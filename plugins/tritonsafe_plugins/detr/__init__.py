from tritonsafe_plugins.detr.patches import family, rfdetr, transformers  # noqa: F401

"""YOLOv5, YOLOv7 and their forks, on today's torch and NumPy.

They are checkouts whose code is in `utils`, which is anybody's name. So the package is known by its
loss, and is then guarded whole, since forks copy each fault into classes and files of their own.

One fault is left: with Pillow 10, YOLOv5 6's thread that draws sample batches fails on `getsize`.
Training goes on without those pictures.
"""

from tritonsafe import LazyPlugin, Plugin, Structure

_STRUCTURE = Structure("utils", "build_targets", mentions="anchor_t", files="loss general utils")


def _load() -> Plugin:
    from tritonsafe_plugins.yolov5 import patches

    # Only the guard is needed. The rest are for faults that some of them do not have.
    return Plugin("yolov5", patches.PATCHES, needs=["*"], structure=_STRUCTURE)


plugin = LazyPlugin("yolov5", _load, structure=_STRUCTURE)

"""A stand-in with the faults of YOLOv5 and YOLOv7."""

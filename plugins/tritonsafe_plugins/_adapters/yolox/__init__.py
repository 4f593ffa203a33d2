"""YOLOX. Boxes there are a centre and a size."""
